//! Times, counts and names as a message gives them.

use crate::settings::Nanos;

/// A time to three decimals, in a unit that suits it: `12.5 ms`.
pub(crate) fn time(nanos: Nanos) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let (size, unit) = units.into_iter().find(|unit| nanos as f64 >= unit.0).unwrap_or((1.0, "ns"));
    format!("{} {unit}", (nanos as f64 / size * 1e3).round() / 1e3)
}

/// `no collectives`, `1 collective`, `6 collectives`.
pub(crate) fn count(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        0 => format!("no {noun}s"),
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// The first ten names, in quotes.
pub(crate) fn names(mut names: impl Iterator<Item: std::fmt::Debug>) -> String {
    let listed: Vec<_> = names.by_ref().take(10).map(|name| format!("{name:?}")).collect();
    let more = if names.next().is_some() { " and more" } else { "" };
    if listed.is_empty() { "none".to_owned() } else { listed.join(", ") + more }
}
