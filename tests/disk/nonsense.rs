//! Files whose checksum is right and which no run could have written, as another program may.

use serde_json::{Value as Json, json};
use trainyard::ErrorKind;

use crate::common::assert_error;
use crate::format::{FIXTURE, WITH_TENSORS, resume_sample};
use crate::{mend_checksum, name};

/// The fixture, taken apart.
struct Parts {
    header: Json,
    /// The tensors before the manifest.
    cells: Vec<u8>,
    manifest: Json,
}

impl Parts {
    fn new() -> Parts {
        Parts::of(FIXTURE)
    }

    fn of(file: &[u8]) -> Parts {
        let (length, rest) = file.split_first_chunk().unwrap();
        let (header, tensors) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let header: Json = serde_json::from_slice(header).unwrap();
        let (cells, manifest) = tensors.split_at(start_of(&header["manifest"]));
        Parts { header, cells: cells.to_vec(), manifest: rmp_serde::from_slice(manifest).unwrap() }
    }

    /// Puts them together again. `change` has the last word on the header.
    fn file(mut self, change: impl FnOnce(&mut Json)) -> Vec<u8> {
        let manifest = rmp_serde::to_vec(&self.manifest).unwrap();
        for (name, bytes) in [("manifest", &manifest[..]), ("checksum", &[0; 4])] {
            self.header[name] = bytes_at(self.cells.len() as u64, bytes.len() as u64);
            self.cells.extend(bytes);
        }
        change(&mut self.header);
        let header = self.header.to_string();
        let length = (header.len() as u64).to_le_bytes();
        let mut file = [&length, header.as_bytes(), &self.cells].concat();
        mend_checksum(&mut file);
        file
    }
}

fn start_of(tensor: &Json) -> usize {
    tensor["data_offsets"][0].as_u64().unwrap() as usize
}

fn bytes_at(start: u64, len: u64) -> Json {
    json!({"dtype": "U8", "shape": [len], "data_offsets": [start, start + len]})
}

fn with_manifest(place: &str, value: Json) -> Vec<u8> {
    println!("{place} = {value}");
    let mut parts = Parts::new();
    *parts.manifest.pointer_mut(place).expect("the manifest has that place") = value;
    parts.file(|_| ())
}

#[track_caller]
fn assert_damaged(file: &[u8], why: &str) {
    assert_error(resume_sample(file), ErrorKind::Checkpoint, &[&name(1), "is damaged", why]);
}

#[test]
fn a_file_whose_keys_are_in_another_order_resumes_alike() -> trainyard::Result<()> {
    let file = Parts::new().file(|_| ());
    assert_ne!(file, FIXTURE);
    assert_eq!(resume_sample(&file)?.outputs(), resume_sample(FIXTURE)?.outputs());
    Ok(())
}

#[test]
fn a_header_that_does_not_describe_the_tensors_is_refused() {
    for (place, value, why) in [
        ("/__metadata__/trainyard_checkpoint", json!("0"), "no format version"),
        ("/__metadata__/trainyard_checkpoint", json!("one"), "no format version"),
        ("/manifest/dtype", json!("I8"), "no manifest"),
        ("/blobs/dtype", json!("I8"), "no blobs"),
        ("/tables~10~1rounds~1values/dtype", json!("I32"), "tables/0/rounds/values"),
        ("/tables~13~1adam~1second/dtype", json!("I32"), "tables/3/adam/second"),
    ] {
        assert_damaged(
            &Parts::new().file(|header| *header.pointer_mut(place).unwrap() = value),
            why,
        );
    }
    let mut file = FIXTURE.to_vec();
    file[..8].fill(0xff);
    mend_checksum(&mut file);
    assert_damaged(&file, "header's length");
}

#[cfg(target_pointer_width = "64")]
#[test]
fn tensors_whose_sizes_add_up_to_the_largest_number_are_refused() {
    let file = Parts::new().file(|header| {
        let mut end = start_of(&header["checksum"]) as u64 + 4;
        while end < u64::MAX {
            let len = (u64::MAX - end).min(1 << 60);
            header[format!("from {end}")] = bytes_at(end, len);
            end += len;
        }
    });
    assert_damaged(&file, "do not add up");
}

#[test]
fn counts_that_no_run_could_have_left_are_refused() {
    let too_high = u64::MAX / 2;
    for (place, value, why) in [
        ("/version", 0, "the version"),
        ("/version", too_high, "the version"),
        ("/tables/1/clocks/0/0", too_high, "clocks"),
    ] {
        assert_damaged(&with_manifest(place, json!(value)), why);
    }
    let mut parts = Parts::new();
    let steps = start_of(&parts.header["tables/3/adam/steps"]);
    parts.cells[steps..][..8].copy_from_slice(&too_high.to_le_bytes());
    assert_damaged(&parts.file(|_| ()), "step count");
}

#[test]
fn blobs_that_stick_out_overlap_or_split_an_element_are_refused() {
    // The global state is the first 7 of 63 bytes.
    for (place, value, why) in [
        ("/global/end", json!(64), "a blob's range"),
        ("/global/start", json!(8), "a blob's range"),
        ("/global/end", json!(8), "a blob's range"),
        ("/global/dtype", json!("u16"), "a blob's range"),
        ("/global/dtype", json!("u7"), "\"u7\" is not an element type"),
    ] {
        assert_damaged(&with_manifest(place, value), why);
    }
}

#[test]
fn messages_that_nobody_could_have_sent_are_refused() {
    let nothing = json!({"dtype": "i16", "start": 0, "end": 0});
    let array = |shape: [usize; 3]| json!({"array": {"shape": shape, "cells": nothing}});
    let pair = |inner, _| json!({"pair": [inner, {"vec": nothing}]});
    for (place, value, why) in [
        ("from", json!(2), "sender"),
        ("world", json!([0, 2]), "no world (0, 2)"),
        ("payload", array([1, 1, 1]), "shape"),
        ("payload", array([0, 2, usize::MAX / 2]), "shape"),
        ("payload", (0..130).fold(json!({"vec": nothing}), pair), "depth limit"),
    ] {
        assert_damaged(&with_manifest(&format!("/workers/1/messages/0/{place}"), value), why);
    }
}

#[test]
fn tables_that_no_run_could_have_opened_are_refused() {
    for (place, value, why) in [
        ("/tables/0/shards", json!(0), "shards"),
        ("/tables/0/rows", json!(usize::MAX), "too large"),
        ("/tables/0/rows", json!(3), "tables/0/rounds/values"),
        ("/tables/1/updater", json!("adam"), "tables/1/momentum/second"),
        ("/tables/1/clocks", json!([[1, false]]), "clocks"),
        ("/tables/5/world", json!([0, 1]), "a table's name"),
    ] {
        assert_damaged(&with_manifest(place, value), why);
    }
}

#[test]
fn unfinished_adds_that_no_worker_could_have_made_are_refused() {
    // Rank 0 has made five adds to a table of 2 × 2 cells, the second by rows. Rank 1 has made
    // none.
    for (place, value, why) in [
        ("consistency", json!("async"), "unfinished round"),
        ("pending/0/round", json!(0), "unfinished round"),
        ("pending/0/round", json!(2), "unfinished round"),
        ("pending/4/round", json!(6), "unfinished round"),
        ("pending/0/rank", json!(1), "unfinished round"),
        ("pending/0/rank", json!(2), "unfinished round"),
        ("pending/0/delta/whole/dtype", json!("i32"), "type or size"),
        ("pending/1/delta/rows/rows", json!([0, 1]), "type or size"),
        ("pending/1/delta/rows/rows", json!([2]), "an add's row"),
    ] {
        assert_damaged(&with_manifest(&format!("/tables/0/{place}"), value), why);
    }
}

#[test]
fn a_list_of_tensors_that_does_not_describe_them_is_refused() {
    for (place, value, why) in [
        ("0/name", json!("weights"), "a tensor's name"),
        ("0/name", json!("absent"), "absent"),
        ("0/dtype", json!("i16"), "moments"),
        ("0/shape", json!([5]), "moments"),
        ("0/shape", json!([2, 2]), "moments"),
        ("1/shape", json!([u64::MAX, 4, u64::MAX]), "weights"),
        (
            "0",
            json!({"name": "checksum", "dtype": "u8", "shape": [4], "divided": false}),
            "checksum",
        ),
    ] {
        let mut parts = Parts::of(WITH_TENSORS);
        *parts.manifest.pointer_mut(&format!("/tensors/{place}")).unwrap() = value;
        assert_damaged(&parts.file(|_| ()), why);
    }
}
