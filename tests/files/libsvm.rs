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
        (sparse(1) + "1 1: 2:3\n", ["line 31: \"1: 2:3\"", "LIBSVM"]),
    ] {
        assert_says(&Folder::with(text).refusal(""), &parts);
    }
    assert_says(&Folder::with(sparse(1) + " 1:1\n").train(""), &["without a label, left out: 1"]);
}
