//! A number is read in one way in all of a file and in every file of its model, or gets a message.

use crate::common::{Folder, MODEL_V1, assert_says, pets, table, weights};

/// Sales from 1,000 to 8,039 with `mark` before the last three digits, and a rate.
fn sales(mark: &str, rate: &str) -> String {
    table("sales\trate\tlevel", 40, |i| {
        format!("{}{mark}{i:03}\t{}{rate}\t{}", 1 + i % 8, i % 3, ["low", "high"][i % 8 / 4])
    })
}

#[test]
fn later_files_are_read_with_the_mark_of_the_training_file() {
    for (text, flags, number) in [
        (sales(".", ",5"), "", "8.900"),
        (sales(".", ""), "--decimal comma", "8.900"),
        (sales(",", ".5"), "", "8,900"),
    ] {
        let folder = Folder::with(text);
        folder.train(flags);
        let (classes, notes) = folder.predict(format!("sales\trate\n{number}\t2\n1100\t2\n"), "");
        assert_eq!(classes, ["high", "low"]);
        assert_says(&notes, &["read as setting thousands apart", number]);
    }
    let folder = Folder::with(sales(".", ",5"));
    folder.write("test", sales(".", ""));
    assert_says(&folder.train("--test test"), &["100.0% test accuracy"]);
}

#[test]
fn a_later_file_with_the_other_mark_is_refused_only_if_that_changes_a_number() {
    let folder = Folder::with(sales(".", ",5"));
    folder.train("");
    assert_eq!(folder.predict("sales,rate\n8900.5,1.5\n", "").0, ["high"]);
    let unclear = "sales,rate\n8.900,1.5\n";
    assert_eq!(folder.predict(unclear, "--decimal point").0, ["low"]);
    let message = folder.run("predict model new", 1);
    assert_says(
        &message,
        &["line 2: \"8.900\"", "training had a decimal comma", "\"1.5\"", "--decimal"],
    );
}

#[test]
fn a_model_without_a_mark_says_how_it_reads_an_ambiguous_number() {
    let folder = Folder::with("");
    folder.write("model", MODEL_V1);
    let (classes, notes) = folder.predict("size\tage\ttown\n1.200\t2\tOslo\n", "");
    assert_eq!(classes, ["cat"]);
    assert_says(&notes, &["read with a decimal point", "\"1.200\""]);
    let (classes, notes) = folder.predict("size\tage\ttown\n1.200\t2,0\tOslo\n", "");
    assert_eq!(classes, ["dog"]);
    assert_says(&notes, &["setting thousands apart", "\"1.200\""]);
}

#[test]
fn only_numeric_features_choose_the_mark() {
    let with = |fraction: &str, codes: [&str; 3]| {
        table("mass,code,y", 30, |i| {
            format!("{}{},\"{}\",{}", 1 + i % 8, ["", fraction][i % 2], codes[i % 3], i % 8 / 4)
        })
    };
    for (codes, flags) in [
        (["1,7", "2,7", "3,7"], "--ignore code"),
        (["1,7", "2,7", "3,7"], "--text code"),
        (["1,7", "2,7", "3,7"], "--label code"),
        (["a", "b", "3,7"], ""),
    ] {
        assert!(
            weights(with(".125", codes), flags) == weights(with(".1250", codes), flags),
            "{flags}"
        );
    }
    let folder = Folder::with(pets());
    folder.train("");
    assert_eq!(folder.predict("size,age,town,extra\n1.125,2,Oslo,\"1,7\"\n", "").0, ["cat"]);
}

#[test]
fn the_end_of_a_long_file_counts_as_much_as_its_start() {
    let long = |first: &str, last: &str| {
        let filler = "x".repeat(2000);
        table(&format!("x;text;y\n{first};a;0"), 100, |i| format!("{};{filler};{}", i % 7, i % 2))
            + &format!("{last};a;1\n")
    };
    assert_says(
        &Folder::with(long("1", "1.250")).refusal(""),
        &["line 103: \"1.250\"", "--decimal"],
    );
    assert!(weights(long("1.250", "0,5"), "") == weights(long("1250", "0.5"), ""));
    assert!(weights(long("1.250", "0.5"), "") == weights(long("1.25", "0.5"), ""));
    let message = Folder::with(long("0.5", "2,5")).refusal("");
    assert_says(&message, &["line 103: \"2,5\"", "\"0.5\" on line 2"]);
}

#[test]
fn numeric_labels_match_across_marks() {
    let points = table("x;y", 30, |i| format!("{};{}.5", i % 7, i % 2));
    let folder = Folder::with(points.replace('.', ","));
    folder.write("test", points);
    assert_says(&folder.train("--test test"), &["2 classes: \"0.5\", \"1.5\""]);
}

/// Prices from 500 to 1,999, with `mark` after the thousands, and a rating.
fn prices(mark: &str, rating: &str) -> String {
    table("price\trating\tdear", 60, |i| {
        let price = 500 + i * 137 % 1500;
        let shown =
            if price < 1000 { price.to_string() } else { format!("1{mark}{:03}", price - 1000) };
        format!("{shown}\t{}{rating}\t{}", i % 3, price > 1500)
    })
}

#[test]
fn a_mark_before_three_digits_among_whole_numbers_is_not_taken_for_a_decimal_one() {
    let expected = weights(prices("", ""), "");
    for (mark, flag) in [(".", "--decimal comma"), (",", "--decimal point")] {
        assert_says(&Folder::with(prices(mark, "")).refusal(""), &["line 6", "thousands", flag]);
        assert!(weights(prices(mark, ""), flag) == expected);
    }
    // Another column's decimal mark does not settle it.
    for (mark, flag) in [(".", "--decimal point"), (",", "--decimal comma")] {
        let folder = Folder::with(prices(mark, &format!("{mark}5")));
        assert_says(&folder.refusal(""), &["line 6", "among whole numbers", flag]);
        folder.train(flag);
    }
}

#[test]
fn nor_is_it_in_a_later_file_if_training_had_only_whole_numbers() {
    let folder = Folder::with(prices("", ""));
    folder.write("test", prices(".", ""));
    assert_says(&folder.refusal("--test test"), &["test: line 6", "--decimal comma"]);
    folder.train("");
    assert_eq!(folder.predict("price\trating\n1.950\t1\n", "--decimal comma").0, ["true"]);
    assert_says(&folder.run("predict model new", 1), &["\"1.950\"", "--decimal comma"]);
}

#[test]
fn three_decimals_are_no_cause_for_doubt_in_an_ordinary_column() {
    let columns: [fn(usize) -> String; 3] = [
        |i| format!("{}.125", 1 + i % 40),
        |i| if i % 4 == 0 { "0".to_owned() } else { format!("{}.125", 1 + i % 40) },
        |i| ((i % 13) as f64 * 100.125).to_string(),
    ];
    for column in columns {
        let with = |end: &str| {
            table("x,y", 30, |i| format!("{},{}", column(i), i % 2)).replace(".125,", end)
        };
        assert!(weights(with(".125,"), "") == weights(with(".1250,"), ""));
    }
}
