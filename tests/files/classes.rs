//! Labels: which classes they make, and which of those are trained and tested on.

use serde_json::json;

use crate::common::{Folder, assert_says, pets, sparse, table};

#[test]
fn a_test_class_that_training_never_saw_is_shown_in_both_spellings() {
    let folder = Folder::with(pets());
    folder.write("test", pets().replace("dog", "dog."));
    assert_says(&folder.refusal("--test test"), &["test: line 3", "\"dog.\"", "\"dog\""]);
    assert_says(&folder.train("--test test --spelling loose"), &["30 to train on, 30 to test on"]);
}

/// Gives the class of each row.
type Pattern = fn(usize) -> usize;

/// A file whose only feature names the class, so that a fair split gives a perfect score.
fn easy(rows: usize, class: impl Fn(usize) -> usize) -> Folder {
    Folder::with(table("x,one,y", rows, |i| format!("x{0},1,c{0}", class(i))))
}

#[test]
fn classes_that_repeat_in_step_with_the_split_are_split_one_by_one() {
    let patterns: [(usize, Pattern); 10] = [
        (300, |i| i % 5),
        (10, |i| i % 5),
        (300, |i| i % 10),
        (45, |i| i % 15),
        (300, |i| i % 5 / 4),
        (300, |i| i % 5 / 3),
        (300, |i| i % 20 / 2),
        (40, |i| i % 20 / 2),
        // Now and then a row is out of turn.
        (300, |i| (i + usize::from(i % 31 == 0)) % 20 / 2),
        (300, |i| (i + usize::from(i % 31 == 0)) % 5),
    ];
    for (rows, class) in patterns {
        let printed = easy(rows, class).train("");
        assert_says(&printed, &["(every fifth row of each class)", "100.0% test accuracy"]);
    }
    let folder = easy(300, |i| i % 5);
    assert_says(&folder.train(""), &["240 to train on, 60 to test on"]);
    let categories = &folder.preprocessing()["features"]["table"]["text"][0]["categories"];
    assert_eq!(*categories, json!(["x0", "x1", "x2", "x3", "x4"]));

    let text: String = (0..100).map(|i| format!("{} {}:1\n", i % 5, 1 + i % 5)).collect();
    assert_says(&Folder::with(text).train(""), &["100.0% test accuracy"]);
}

#[test]
fn other_orders_keep_the_split_by_rows() {
    let patterns: [Pattern; 5] =
        [|i| i % 2, |i| i % 7, |i| i / 60, |i| i / 5 % 5, |i| i * i * 31 % 97 % 10];
    for class in patterns {
        assert_says(&easy(300, class).train(""), &["60 to test on (every fifth row)"]);
    }
    let printed = easy(300, |i| i % 2).train("--split classes");
    assert_says(&printed, &["60 to test on (every fifth row of each class)"]);
}

#[test]
fn a_class_on_one_side_of_the_split_gets_a_note() {
    assert_says(
        &easy(50, |i| i % 5).train("--split rows"),
        &[
            "only in the test rows, so the model cannot learn them: \"c4\"; shuffle",
            "only in the training rows, so the test says nothing of them: \"c0\", \"c1\", \"c2\", \"c3\";",
        ],
    );
    assert!(!easy(50, |i| i % 3).train("").contains("fall only"));
}

/// Sixty rows of two classes, but with `marker` for the label of every `period`th.
fn marked(classes: [&str; 2], marker: &str, period: usize) -> Folder {
    let label = |i: usize| if i % period == 2 { marker } else { classes[i % 2] };
    Folder::with(table("x,y", 60, |i| format!("{},{}", i % 7, label(i))))
}

#[test]
fn a_label_that_could_be_a_class_or_missing_is_refused_with_both_flags() {
    for marker in ["NA", "na", "N/A", "n/a", "NULL", "null", "nan", "NaN", "?"] {
        let folder = marked(["yes", "no"], marker, 3);
        assert_says(&folder.refusal(""), &["line 4", marker, "--not-missing", "--missing"]);
        let kept = folder.train(&format!("--not-missing {marker}"));
        assert_says(&kept, &["48 to train on", "3 classes"]);
        assert_says(
            &folder.train(&format!("--missing {marker}")),
            &["32 to train on", "2 classes"],
        );
    }
    assert_says(&marked(["EU", "AS"], "NA", 60).refusal(""), &["--not-missing \"NA\""]);
}

#[test]
fn a_label_is_missing_if_it_is_empty_or_rare_or_among_numbers() {
    for folder in
        [marked(["yes", "no"], "", 3), marked(["yes", "no"], "NA", 30), marked(["0", "1"], "NA", 3)]
    {
        assert_says(&folder.train(""), &["2 classes", "left out"]);
    }
}

#[test]
fn a_class_or_category_called_na_can_be_kept() {
    let region = |i: usize| ["AS", "EU", "NA"][i % 3];
    let x = |i: usize| if i == 0 { "NA".to_owned() } else { (i % 7).to_string() };
    let folder =
        Folder::with(table("x,from,to", 30, |i| format!("{},{},{}", x(i), region(i), region(i))));
    assert_says(
        &folder.train("--missing NA"),
        &["(--not-missing makes it a class): 10 (first on line 4: \"NA\")"],
    );

    assert_says(
        &folder.train("--not-missing NA"),
        &["24 to train on, 6 to test on", "training mean: 1 "],
    );
    assert_eq!(folder.preprocessing()["classes"]["names"], json!(["AS", "EU", "NA"]));
    assert_eq!(
        folder.predict("x,from\n3,NA\n3,EU\n", ""),
        (vec!["NA".into(), "EU".into()], String::new())
    );

    let folder = Folder::with(sparse(1).replace("+1", "NA"));
    assert_says(&folder.refusal(""), &["--not-missing"]);
    assert_says(&folder.train("--not-missing NA"), &["2 classes: \"-1\", \"NA\""]);
}

#[test]
fn a_last_row_of_totals_is_refused_and_a_rare_class_there_is_not() {
    let numbers = table("town,x,y", 30, |i| format!("t{},{},{}", i % 3, i % 7, i % 2));
    for (text, cause) in [
        (numbers.clone() + "Sum,85,15\n", "line 32: \"15\""),
        (pets() + "1950,85,,Total\n", "line 32: \"Total\""),
    ] {
        assert_says(&Folder::with(text).refusal(""), &[cause, "row of totals"]);
    }
    let folder = Folder::with(numbers.clone() + "Sum,85,15\n");
    assert_says(&folder.refusal(""), &["--not-missing=\"15\""]);
    assert_says(&folder.train("--not-missing=15"), &["3 classes"]);
    assert_says(&Folder::with(numbers + "t0,3,2\n").train(""), &["3 classes"]);
}
