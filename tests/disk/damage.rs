//! Random damage to a file.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use trainyard::ErrorKind;

use crate::common::assert_error;
use crate::format::{FIXTURE, resume_sample};
use crate::{allocator, mend_checksum, name};

#[derive(Clone, Debug)]
enum Damage {
    Cut,
    Flip(u8),
    Insert(Vec<u8>),
    Overwrite(Vec<u8>),
}

/// A place in the fixture, and what happens there.
fn damage() -> impl Strategy<Value = (usize, Damage)> {
    let noise = prop_oneof![
        prop::collection::vec(any::<u8>(), 1..9),
        (0..8u8).prop_map(|small| vec![small]),
        Just(vec![0xff; 16]),
        // MessagePack's longest array, and a length of a terabyte.
        Just(vec![0xdd, 0xff, 0xff, 0xff, 0xff]),
        Just(vec![0xcf, 0, 0, 1, 0, 0, 0, 0, 0]),
    ];
    let damage = prop_oneof![
        1 => Just(Damage::Cut),
        3 => (0..8u8).prop_map(Damage::Flip),
        1 => noise.clone().prop_map(Damage::Insert),
        3 => noise.prop_map(Damage::Overwrite),
    ];
    (0..FIXTURE.len(), damage)
}

fn damaged((at, damage): (usize, Damage)) -> Vec<u8> {
    let mut bytes = FIXTURE.to_vec();
    match damage {
        Damage::Cut => bytes.truncate(at),
        Damage::Flip(bit) => bytes[at] ^= 1 << bit,
        Damage::Insert(new) => drop(bytes.splice(at..at, new)),
        Damage::Overwrite(new) => {
            for (old, new) in bytes[at..].iter_mut().zip(new) {
                *old = new;
            }
        }
    }
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_is_never_read(damage in damage()) {
        let file = damaged(damage);
        if file != FIXTURE {
            assert_error(resume_sample(&file), ErrorKind::Checkpoint, &[&name(1), "damaged"]);
        }
    }

    /// Such a file may be another valid checkpoint, on which the trainer may fail in its own ways.
    #[test]
    fn a_damaged_file_with_a_mended_checksum_causes_no_panic_or_huge_allocation(
        damages in prop::array::uniform4(damage()),
    ) {
        for mut file in damages.map(damaged) {
            mend_checksum(&mut file);
            match resume_sample(&file) {
                Ok(run) => prop_assert!(!run.outputs()[0].is_empty(), "it started afresh"),
                Err(error) => prop_assert!(error.kind() != ErrorKind::Panic, "{error}"),
            }
            prop_assert!(allocator::largest() < 64 << 20);
        }
    }
}
