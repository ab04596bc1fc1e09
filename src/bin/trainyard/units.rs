//! Quantities as people write them: `25us`, `10Gbit`, `1.3GB`. The parsers' errors follow clap's
//! "invalid value for --flag".

use std::time::Duration;

/// The longest time that a flag may give. Simulated time itself ends after 584 years.
const MAX_TIME: Duration = Duration::from_secs(365 * 86_400);
const MAX_BYTES: f64 = 1e15;

/// A length of time, such as `25us`, `1.5 s` or `10m`.
pub fn time(text: &str) -> Result<Duration, String> {
    const HELP: &str = "write a time such as 25us, 1.5s or 10m (units: ns, us, ms, s, m, h, d)";
    let (count, unit) = split(text, HELP)?;
    let seconds = match unit.to_lowercase().as_str() {
        "" if count == 0.0 => 0.0,
        "ns" => 1e-9,
        "us" | "µs" | "μs" | "usec" => 1e-6,
        "ms" | "msec" => 1e-3,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        _ => return Err(unknown(unit, HELP)),
    };
    let time = Duration::try_from_secs_f64(count * seconds).ok();
    time.filter(|&time| time <= MAX_TIME).ok_or_else(|| "the limit is 365 days".into())
}

/// Bytes a second, from `10Gbit`, `10Gbps`, `1.25GB` or `1.25 GB/s`.
pub fn bandwidth(text: &str) -> Result<f64, String> {
    const HELP: &str = "write a rate in bits or bytes a second, such as 10Gbit or 1.25GB";
    let (count, unit) = split(text, HELP)?;
    let amount = ["/s", "/sec", "ps"].iter().find_map(|end| unit.strip_suffix(end)).unwrap_or(unit);
    // `gbps` is only ever bits, but a bare `gb` is often meant as bytes.
    if amount == unit && unit.ends_with('b') && !unit.starts_with(char::is_uppercase) {
        return Err(format!("{unit:?} could be bits or bytes; {HELP}"));
    }
    bytes(count, amount, 0.125).ok_or_else(|| unknown(unit, HELP)).and_then(check_bytes)
}

/// Bytes, from `1.3GB` or `512MiB`.
pub fn size(text: &str) -> Result<f64, String> {
    const HELP: &str = "write a size such as 500MB, 1.3GB or 2GiB";
    let (count, unit) = split(text, HELP)?;
    // Nobody gives a model's size in bits by a small `b`.
    bytes(count, unit, 1.0).ok_or_else(|| unknown(unit, HELP)).and_then(check_bytes)
}

/// A plain number from `least` to `most`.
pub fn number(text: &str, least: f64, most: f64) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| format!("{text:?} is not a number from {least} to {most}"))
}

/// A number with or without a letter for its power of 1,000, such as `300B`, `15 T` or `1.4e12`.
pub fn amount(text: &str) -> Option<f64> {
    let (count, unit) = split(text, "").ok()?;
    // A billion is G to an engineer and B to everybody else.
    let unit = unit.to_lowercase().replace('b', "g");
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|&known| known == unit)?;
    Some(count * 1000_u64.pow(power as u32) as f64)
}

/// A whole number from 1 to `MOST`.
pub fn count<const MOST: usize>(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MOST).contains(count));
    count.ok_or_else(|| format!("it must be a whole number from 1 to {MOST}"))
}

/// Bytes in the largest decimal unit that leaves at least 1.
pub fn show_bytes(bytes: f64) -> String {
    let units = [("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)];
    match units.into_iter().find(|&(_, size)| bytes >= size) {
        Some((unit, size)) => format!("{:.2} {unit}", bytes / size),
        None => format!("{bytes:.0} B"),
    }
}

/// Seconds, with three digits or more however short the time is.
pub fn show_seconds(seconds: f64) -> String {
    if seconds < 0.1 { format!("{:.3} ms", seconds * 1e3) } else { format!("{seconds:.3} s") }
}

/// A time that may be long, in the largest unit that leaves at least 1.
pub fn show_span(seconds: f64) -> String {
    let units = [("d", 86_400.0), ("h", 3600.0), ("min", 60.0), ("s", 1.0)];
    match units.into_iter().find(|&(_, size)| seconds >= size) {
        Some((unit, size)) => format!("{} {unit}", (10.0 * seconds / size).round() / 10.0),
        None => show_seconds(seconds),
    }
}

/// A number of workers, in the singular if it is one.
pub fn show_workers(count: usize) -> String {
    format!("{count} worker{}", if count == 1 { "" } else { "s" })
}

/// The number, and the letters after it.
fn split<'a>(text: &'a str, help: &str) -> Result<(f64, &'a str), String> {
    let text = text.trim();
    let digits = text.trim_end_matches(|c: char| c.is_alphabetic() || c == '/');
    match digits.trim().parse::<f64>() {
        Ok(count) if count >= 0.0 => Ok((count, &text[digits.len()..])),
        Ok(count) if count < 0.0 => Err("it cannot be negative".into()),
        _ => Err(format!("it is not one number and one unit; {help}")),
    }
}

fn bytes(count: f64, unit: &str, small_b: f64) -> Option<f64> {
    let b = if unit.ends_with('b') { small_b } else { 1.0 };
    let unit = unit.to_lowercase();
    let (prefix, each) = [("bits", 0.125), ("bit", 0.125), ("bytes", 1.0), ("byte", 1.0), ("b", b)]
        .into_iter()
        .find_map(|(name, each)| Some((unit.strip_suffix(name)?, each)))?;
    let (prefix, base) = match prefix.strip_suffix('i') {
        Some(prefix) if !prefix.is_empty() => (prefix, 1024_u64),
        _ => (prefix, 1000),
    };
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|&known| known == prefix)?;
    Some(count * each * base.pow(power as u32) as f64)
}

fn check_bytes(bytes: f64) -> Result<f64, String> {
    let is_in_range = (1.0..=MAX_BYTES).contains(&bytes);
    is_in_range.then_some(bytes).ok_or_else(|| "it must be from 1B to 1PB".into())
}

fn unknown(unit: &str, help: &str) -> String {
    match unit {
        "" => format!("it has no unit; {help}"),
        _ => format!("{unit:?} is not a known unit; {help}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_quantity_agree() {
        for text in ["25us", "25 µs", "0.025ms", "2.5e-5s", "25000NS"] {
            assert_eq!(time(text), Ok(Duration::from_micros(25)), "{text}");
        }
        for text in ["10Gbit", "10 Gbit/s", "10gbps", "10Gb", "1.25GB", "1.25GB/s", "1250MBps"] {
            assert_eq!(bandwidth(text), Ok(1.25e9), "{text}");
        }
        assert_eq!((time("10m"), time("0")), (Ok(Duration::from_secs(600)), Ok(Duration::ZERO)));
        assert_eq!([size("1.3GB"), size("1.3gb"), size("2KiB")], [1.3e9, 1.3e9, 2048.0].map(Ok));
    }

    #[test]
    fn what_is_unclear_or_absurd_is_refused_with_its_cause() {
        for (error, cause) in [
            (time("25").err(), "no unit"),
            (time("-1s").err(), "negative"),
            (time("1e999s").err(), "limit"),
            (time("NaN s").err(), "one number"),
            (time("1,5s").err(), "one number"),
            (bandwidth("10gb").err(), "bits or bytes"),
            (bandwidth("10G").err(), "not a known unit"),
            (bandwidth("0Gbit").err(), "from 1B"),
            (size("1GB/s").err(), "not a known unit"),
        ] {
            assert!(
                error.as_ref().is_some_and(|error| error.contains(cause)),
                "{error:?}: {cause}"
            );
        }
    }
}
