//! `predict` gives each row its prediction, in order.

use std::fs;

use crate::common::{Folder, assert_says, pets, sparse, table};

#[test]
fn predict_matches_columns_by_name_and_keeps_formulas_as_text() {
    let folder = Folder::with(pets().replace("dog", "=1+1"));
    folder.train("");
    folder.write("new", "TOWN;note;Age;Size\nOslo;x;3;120,5\nParis;y;NA;2\n");
    let printed = folder.run("predict model new", 0);
    let classes: Vec<_> = printed.lines().map(|line| line.split(',').next().unwrap()).collect();
    assert_eq!(classes, ["prediction", "'=1+1", "cat"]);

    folder.run("predict model new --output out", 0);
    folder.write("new", "town,age\nOslo,3\n");
    assert_says(&folder.run("predict model new --output out", 1), &["lacks", "\"size\""]);
    assert_eq!(folder.read("out"), printed.as_bytes());
    assert_eq!(fs::read_dir(folder.0.path()).unwrap().count(), 4);
}

/// A model that says `high` above 3.5, and so for a missing value, which becomes a mean over 4.
fn threshold(flags: &str) -> Folder {
    let x = |i: usize| [0, 1, 6, 7, 6, 7, 7][i % 7];
    let level = |i| if x(i) > 3 { "high" } else { "low" };
    let folder =
        Folder::with(table("x,y,level", 70, |i| format!("{},{},{}", x(i), i % 2, level(i))));
    folder.train(flags);
    folder
}

#[test]
fn a_row_of_empty_cells_keeps_its_place() {
    let folder = threshold("");
    for (rows, expected) in [
        ("x,y\n0,1\n,\n0,1\n,\n", ["low", "high", "low", "high"]),
        (",\nx\ty\n\t\n0\t1\n0\t1\n\"\"\t \n", ["high", "low", "low", "high"]),
        (",\n0,\n0,1\n7,1\n", ["high", "low", "low", "high"]),
    ] {
        let (classes, notes) = folder.predict(rows, "");
        assert_eq!(classes, expected, "{rows}");
        assert_says(&notes, &["empty rows, predicted"]);
    }
    let (classes, notes) = folder.predict("x,y\n0,1\n\n7,1\n\n", "");
    assert_eq!(classes, ["low", "high"]);
    assert_says(&notes, &["blank lines, given no prediction: 1 (first on line 3)"]);
}

#[test]
fn a_file_of_one_column_may_have_blank_lines_and_decimal_commas() {
    let folder = threshold("--ignore y");
    assert_eq!(folder.predict("x\n0\n\n0\n\"\"\n\n", "").0, ["low", "high", "low", "high"]);
    assert_eq!(folder.predict("x\n0,7\n7,0\n", "").0, ["low", "high"]);
}

#[test]
fn a_blank_line_among_unlabelled_libsvm_rows_is_a_row_of_zeros() {
    let folder = Folder::with(sparse(1));
    folder.train("");
    let (classes, _) = folder.predict("1:1\n\n2:1\n", "");
    assert_eq!(classes, folder.predict("0 1:1\n0\n0 2:1\n", "").0);
    assert_eq!([&classes[0], &classes[2]], ["-1", "1"]);
}
