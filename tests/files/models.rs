//! Saved models: each version of the format opens, and anything else is refused.

use serde_json::json;

use crate::common::{Folder, MODEL_V1, assert_says, pets};

/// Trained with decimal commas and `--not-missing NA`, on sizes in thousands.
const MODEL_V2: &[u8] = include_bytes!("../fixtures/model-v2/model.safetensors");

/// Checks a model of the pets on `row`, which stands for this size, age 2 and the second town.
fn assert_follows_formula(model: &[u8], row: &str, size: f64) {
    let folder = Folder::with(format!("size;age;town\n{row}\n"));
    folder.write("model", model);
    let saved = folder.preprocessing();
    let scaled = |column: usize, x: f64| {
        let column = &saved["features"]["table"]["numeric"][column];
        (x - column["mean"].as_f64().unwrap()) / column["deviation"].as_f64().unwrap()
    };
    let inputs = [scaled(0, size), scaled(1, 2.0), 0.0, 1.0, 0.0, 1.0];
    let weights: Vec<f32> =
        folder.tensor("weights").as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    let lead: f64 = weights.chunks(2).zip(inputs).map(|(w, x)| f64::from(w[1] - w[0]) * x).sum();
    let printed = folder.run("predict model data", 0);
    let (class, probability) = printed.lines().nth(1).unwrap().split_once(',').unwrap();
    assert_eq!(class, if lead > 0.0 { "dog" } else { "cat" });
    assert!((probability.parse::<f64>().unwrap() - 1.0 / (1.0 + (-lead.abs()).exp())).abs() < 1e-5);
}

#[test]
fn a_version_1_model_gives_the_probabilities_of_its_formula() {
    assert_follows_formula(MODEL_V1, "60;2;Oslo", 60.0);
}

#[test]
fn a_version_2_model_also_keeps_its_decimal_mark_and_its_category_na() {
    assert_follows_formula(MODEL_V2, "60.000;2;NA", 60_000.0);
}

#[test]
fn a_version_3_model_also_knows_how_often_each_index_is_used_and_which_is_left_out() {
    let folder = Folder::with("1:5 2:1\n1:5000 2:1\n1:5 3:1\n");
    folder.write("model", include_bytes!("../fixtures/model-v3/model.safetensors"));
    assert_eq!(folder.preprocessing()["features"]["libsvm"]["uses"], json!([32, 16, 16]));
    let printed = folder.run("predict model data", 0);
    let lines: Vec<_> = printed.lines().collect();
    assert_eq!(lines[1], lines[2]);
    assert!(lines[1].starts_with("0,") && lines[3].starts_with("1,"), "{printed}");
}

#[test]
fn a_damaged_foreign_or_newer_model_is_refused() {
    let changed = |word: &[u8], offset: usize| {
        let mut bytes = MODEL_V1.to_vec();
        bytes[MODEL_V1.windows(word.len()).position(|found| found == word).unwrap() + offset] += 3;
        bytes
    };
    let folder = Folder::with(pets());
    for (bytes, cause) in [
        (MODEL_V1[..MODEL_V1.len() - 1].to_vec(), "damaged"),
        (changed(b"Oslo", 0), "checksum"),
        (changed(b"version\\\":1", 10), "format version 4"),
        (changed(b"trainyard-model", 0), "not one that `train --save` wrote"),
        (pets().into(), "not a safetensors file"),
    ] {
        folder.write("model", bytes);
        assert_says(&folder.run("predict model data", 1), &[cause]);
    }
}
