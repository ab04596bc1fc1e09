//! How rank 0 finds that no process can go on, by Mattern's four-counter method: two waves of
//! answers in which all are quiescent, nothing has moved, and all that was sent has been received.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const BETWEEN_WAVES: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Counts {
    pub sent: u64,
    pub received: u64,
}

#[derive(Default)]
pub(super) struct Waves {
    missing: usize,
    /// The total of the present wave, while all its answers are from quiescent processes.
    total: Option<Counts>,
    previous: Option<Counts>,
    began: Option<Instant>,
}

impl Waves {
    /// Says whether it is time to ask all `processes` again, and if so expects their answers.
    pub fn begin(&mut self, processes: usize) -> bool {
        let is_due =
            self.missing == 0 && self.began.is_none_or(|began| began.elapsed() >= BETWEEN_WAVES);
        if is_due {
            let previous = self.total.replace(Counts::default());
            *self = Waves { missing: processes, previous, began: Some(Instant::now()), ..*self };
        }
        is_due
    }

    /// Takes one process's answer, and says whether the run is deadlocked.
    pub fn answer(&mut self, counts: Option<Counts>) -> bool {
        self.missing -= 1;
        self.total = self.total.zip(counts).map(|(total, more)| Counts {
            sent: total.sent + more.sent,
            received: total.received + more.received,
        });
        self.missing == 0
            && self.total == self.previous
            && self.total.is_some_and(|all| all.sent == all.received)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(waves: &[[Option<(u64, u64)>; 2]]) -> Vec<bool> {
        let mut state = Waves::default();
        let verdict = |answers: &[Option<(u64, u64)>; 2]| {
            state.began = None;
            assert!(state.begin(2));
            answers.map(|answer| {
                state.answer(answer.map(|(sent, received)| Counts { sent, received }))
            })[1]
        };
        waves.iter().map(verdict).collect()
    }

    #[test]
    fn only_two_equal_waves_with_nothing_under_way_are_a_deadlock() {
        let settled = [Some((3, 2)), Some((2, 3))];
        let in_flight = [Some((3, 1)), Some((1, 2))];
        assert_eq!(
            verdicts(&[in_flight, in_flight, settled, settled]),
            [false, false, false, true]
        );
        assert_eq!(verdicts(&[settled, [Some((3, 2)), None], settled]), [false; 3]);
    }
}
