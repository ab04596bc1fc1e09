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

#[test]
fn a_class_on_one_side_of_the_default_split_gets_a_note() {
    let in_turn = |classes: usize| {
        Folder::with(table("x,y", 50, |i| format!("{},c{}", i % 7, i % classes))).train("")
    };
    assert_says(
        &in_turn(5),
        &[
            "only in the test rows, so the model cannot learn them: \"c4\"; shuffle",
            "only in the training rows, so the test says nothing of them: \"c0\", \"c1\", \"c2\", \"c3\";",
        ],
    );
    assert!(!in_turn(3).contains("fall only"));
}

#[test]
fn a_class_or_category_called_na_can_be_kept() {
    let region = |i: usize| ["AS", "EU", "NA"][i % 3];
    let x = |i: usize| if i == 0 { "NA".to_owned() } else { (i % 7).to_string() };
    let folder =
        Folder::with(table("x,from,to", 30, |i| format!("{},{},{}", x(i), region(i), region(i))));
    assert_says(
        &folder.train(""),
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
