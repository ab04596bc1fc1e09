//! What version 0.1 stored still serves, even for files that are read in another way today.
//!
//! Each folder of `fixtures/trained-by-0.1` has a file, and what that version made of it: the
//! checkpoint after 8 of 16 steps, the final model, and that model's predictions for the file.

use std::fs;

use crate::common::{Folder, assert_says};

/// Each folder, the flags that it was trained with, and the flag that it needs now.
const JOBS: [(&str, &str, &str); 6] = [
    ("row-numbers", "", "--keep id"),
    ("libsvm-row-numbers", "--strategy bsp", "--keep 1"),
    ("class-na", "--strategy bsp", "--missing \"NA\""),
    ("thousands", "--strategy local", "--decimal point"),
    ("classes-in-turn", "", "--split rows"),
    ("scaled", "--strategy bsp --engine sim --model-size 1MB", ""),
];

fn copy_of(job: &str) -> Folder {
    let stored = format!("{}/tests/fixtures/trained-by-0.1/{job}", env!("CARGO_MANIFEST_DIR"));
    let folder = Folder::with("");
    for file in fs::read_dir(stored).unwrap().map(Result::unwrap) {
        folder.write(file.file_name().to_str().unwrap(), fs::read(file.path()).unwrap());
    }
    folder.write("model", folder.read("model.safetensors"));
    folder
}

#[test]
fn a_model_of_version_0_1_gives_the_predictions_that_it_gave() {
    for (job, ..) in JOBS {
        let folder = copy_of(job);
        let printed = folder.run("predict model data", 0);
        assert!(printed.as_bytes() == folder.read("predictions.csv"), "{job}");
    }
}

#[test]
fn a_checkpoint_of_version_0_1_resumes_to_the_same_weights_with_the_flag_that_its_error_names() {
    for (job, flags, needed) in JOBS {
        let folder = copy_of(job);
        let expected = folder.tensor("weights");
        let line = format!(
            "train data --workers 2 --steps 16 --batch 8 --checkpoint-every 8 --checkpoint-dir . \
             --save model --json {flags}"
        );
        if !needed.is_empty() {
            assert_says(&folder.run(&line, 1), &[needed]);
        }
        let printed = folder.run(&format!("{line} {}", needed.replace('"', "")), 0);
        assert_says(&printed, &["\"resumed_steps\": 8"]);
        assert!(folder.tensor("weights") == expected, "{job}");
    }
}
