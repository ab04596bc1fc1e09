//! LIBSVM files as programs write them.

use crate::common::{Folder, assert_says, each_line, sparse, weights};

#[test]
fn libsvm_with_comments_query_ids_or_indices_from_0_trains_the_same_weights() {
    let expected = weights(sparse(1), "");
    let noisy = each_line(&sparse(1), |_, line| line.replacen(' ', ".0\tqid:7 ", 1) + " # seen");
    for text in [format!("# made today\n\n{noisy}"), sparse(0), sparse(4_000_000_000)] {
        assert!(weights(&text, "") == expected, "{text}");
    }
}

#[test]
fn padded_pairs_and_costs_train_the_same_weights() {
    let expected = weights(sparse(1), "");
    let with = |field: &str| each_line(&sparse(1), |_, line| line.replacen(' ', field, 1));
    for text in [
        sparse(1).replace(':', ":  "),
        sparse(1).replace(':', " : "),
        with(" cost:2.5 "),
        with(" sid:1 qid: 2 "),
    ] {
        assert!(weights(&text, "") == expected, "{text}");
    }
    assert_says(
        &Folder::with(with(" cost:2 ")).train(""),
        &["cost: weights, left out", ": 30 (first on line 1"],
    );
    assert!(
        weights(sparse(1).replace("0.5", "NA"), "") == weights(sparse(1).replace("0.5", "nan"), "")
    );
}

#[test]
fn what_is_nearly_libsvm_is_refused_and_not_read_as_a_table() {
    for (text, parts) in [
        (sparse(1).replace("+1 ", "1:0.5 "), ["line 2: \"1:0.5\"", "label:weight"]),
        (
            each_line(&sparse(1), |_, line| line.replacen(' ', ":2 ", 1)),
            ["line 1: \"-1:2\"", "label:weight"],
        ),
        (sparse(1).replace('.', ","), ["line 1: \"3:0,5\"", "LIBSVM"]),
        (sparse(1).replace(":1 ", ":1, "), ["line 1: \"1:1,\"", "LIBSVM"]),
        (sparse(1) + "1 1: 2:3\n", ["line 31: \"1:2:3\"", "LIBSVM"]),
    ] {
        assert_says(&Folder::with(text).refusal(""), &parts);
    }
    assert_says(&Folder::with(sparse(1) + " 1:1\n").train(""), &["without a label, left out: 1"]);
}

/// Rows whose first feature gives the class away.
fn dense(first_index: usize) -> String {
    let row = |i: usize| {
        format!("{} {first_index}:{} {}:{}\n", i % 2, ["-1", "1"][i % 2], first_index + 1, i % 3)
    };
    (0..30).map(row).collect()
}

#[test]
fn a_file_that_counts_its_indices_otherwise_is_refused_with_the_shift_that_reads_it() {
    for (trained, other, flag) in [(1, 0, "--shift-indices 1"), (0, 1, "--shift-indices -1")] {
        let folder = Folder::with(dense(trained));
        folder.write("test", dense(other));
        assert_says(&folder.refusal("--test test"), &["test: ", flag]);
        assert_says(&folder.train(&format!("--test test {flag}")), &["100.0% test accuracy"]);
        assert_says(&folder.run("predict model test", 1), &[flag]);
        let expected = folder.run("predict model data", 0);
        assert_eq!(folder.run(&format!("predict model test {flag}"), 0), expected);
        assert_ne!(folder.run("predict model test --shift-indices 0", 0), expected);
    }
}

#[test]
fn a_shift_is_noticed_even_if_the_first_and_the_last_index_are_not_used() {
    let words = |first: usize| -> String {
        (0..60).map(|i| format!("{} {}:1\n", i % 2, first + 3 + 3 * (i % 12))).collect()
    };
    for (trained, other, flag) in [(1, 0, "--shift-indices 1"), (0, 1, "--shift-indices -1")] {
        let folder = Folder::with(format!("0 {trained}:1 50:1\n{}", words(trained)));
        folder.write("test", words(other));
        assert_says(&folder.refusal("--test test"), &[flag]);
        folder.write("test", words(trained));
        folder.train("--test test");
    }
}

#[test]
fn an_index_that_training_never_saw_is_no_shift() {
    for (trained, row) in [(0, "0:1 2:1 5:1\n"), (1, "2:1 6:1\n"), (0, "1:1 3:1\n")] {
        let folder = Folder::with(sparse(trained));
        folder.train("");
        assert_eq!(folder.predict(row, "").0.len(), 1);
    }
}
