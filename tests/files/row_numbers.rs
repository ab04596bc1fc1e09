//! A column that only numbers the rows is no feature, since it can give the class away.

use crate::common::{Folder, assert_says, table, weights};

/// Sixty rows of noise, sorted by class.
fn numbered(id: impl Fn(i64) -> String) -> String {
    table("id,x,y", 60, |i| format!("{},{},{}", id(i as i64), i * 7 % 11, i / 30))
}

#[test]
fn consecutive_integers_are_left_out_from_any_start_and_in_any_order() {
    let expected = weights(numbered(|i| i.to_string()), "--ignore id");
    let numberings: [fn(i64) -> String; 10] = [
        |i| i.to_string(),
        |i| (i + 1).to_string(),
        |i| (60 - i).to_string(),
        |i| (i - 30).to_string(),
        |i| (1 + i * 7 % 60).to_string(),
        |i| format!("{i}.0"),
        |i| format!("2024000{i:05}"),
        // Rows were deleted, one was copied, and one lost its number.
        |i| (i + i / 4).to_string(),
        |i| i.max(1).to_string(),
        |i| if i == 7 { String::new() } else { i.to_string() },
    ];
    for id in numberings {
        let folder = Folder::with(numbered(id));
        assert_says(&folder.train(""), &["\"id\" only numbers the rows", "--keep id"]);
        assert!(folder.tensor("weights") == expected, "{}", numbered(id));
        assert_eq!(folder.predict("x\n3\n", ""), folder.predict("id,x\n900,3\n", ""));
    }
}

#[test]
fn a_flag_keeps_row_numbers_as_a_feature() {
    let folder = Folder::with(numbered(|i| i.to_string()).replace("id", "the $day"));
    assert_says(&folder.train(""), &["--keep 1 "]);
    assert_says(&folder.train("--keep 1"), &["2 numeric"]);
    assert_eq!(folder.predict("the $day,x\n0,5\n59,5\n", "").0, ["0", "1"]);
    assert_says(&folder.refusal("--ignore x"), &["no other features", "--keep 1 "]);
}

#[test]
fn rising_integers_with_wide_gaps_are_ambiguous_if_the_classes_are_sorted() {
    let folder = Folder::with(numbered(|i| (1000 + i * i).to_string()));
    assert_says(&folder.refusal(""), &["sorted by class", "--ignore id", "--keep id"]);
    assert_says(&folder.train("--keep id"), &["2 numeric"]);

    let mixed = table("id,x,y", 30, |i| format!("{},{},{}", 1000 + i * i, i % 7, i % 2));
    assert_says(&Folder::with(mixed).train(""), &["2 numeric", "may number the rows"]);
}

#[test]
fn other_numbers_stay_features() {
    let columns: [fn(i64) -> String; 5] = [
        |i| (i * 37 % 200).to_string(),
        |i| (i / 2).to_string(),
        |i| format!("{i}.5"),
        |i| if i < 12 { i.to_string() } else { String::new() },
        // These have the range and the sum of consecutive numbers.
        |i| (if (1..59).contains(&i) { 29 + i % 2 } else { i }).to_string(),
    ];
    for column in columns {
        let printed = Folder::with(numbered(column)).train("");
        assert!(printed.contains("2 numeric") && !printed.contains("the rows"), "{printed}");
    }
}

#[test]
fn row_numbers_are_left_out_of_libsvm_too() {
    let text: String = (0..60).map(|i| format!("{} 1:{i} {}:1\n", i / 30, 2 + i % 3)).collect();
    let folder = Folder::with(text);
    let predictions = |flags| {
        folder.train(flags);
        folder.predict("1:0 2:1\n1:590 2:1\n", "").0
    };
    let without = predictions("");
    assert_eq!(without[0], without[1]);
    assert_eq!(predictions("--keep 1"), ["0", "1"]);
}
