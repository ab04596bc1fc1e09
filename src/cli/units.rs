//! Quantities as people write them: `25us`, `10Gbit`, `1.3GB`. The parsers' errors follow clap's
//! "invalid value for --flag".

use std::time::Duration;

use fundu::{CustomDurationParser, CustomTimeUnit, ParseError, SaturatingInto, TimeUnit};
use parse_size::{ByteSuffix, Config};

/// The longest time that a flag may give. Simulated time itself ends after 584 years.
const MAX_TIME: Duration = Duration::from_secs(365 * 86_400);

const TIME_UNITS: [CustomTimeUnit; 7] = [
    CustomTimeUnit::with_default(TimeUnit::NanoSecond, &["ns"]),
    CustomTimeUnit::with_default(TimeUnit::MicroSecond, &["us", "µs", "μs", "usec"]),
    CustomTimeUnit::with_default(TimeUnit::MilliSecond, &["ms", "msec"]),
    CustomTimeUnit::with_default(TimeUnit::Second, &["s", "sec", "secs", "second", "seconds"]),
    CustomTimeUnit::with_default(TimeUnit::Minute, &["m", "min", "mins", "minute", "minutes"]),
    CustomTimeUnit::with_default(TimeUnit::Hour, &["h", "hr", "hour", "hours"]),
    CustomTimeUnit::with_default(TimeUnit::Day, &["d", "day", "days"]),
];

/// A length of time, such as `25us`, `1.5 s` or `10m`.
pub fn time(text: &str) -> Result<Duration, String> {
    const HELP: &str = "write a time such as 25us, 1.5s or 10m (units: ns, us, ms, s, m, h, d)";
    let parser =
        CustomDurationParser::builder().time_units(&TIME_UNITS).allow_time_unit_delimiter();
    match parser.build().parse(&text.trim().to_lowercase()).map(SaturatingInto::saturating_into) {
        Err(ParseError::NegativeNumber) => Err("it cannot be negative".into()),
        Err(_) => Err(format!("it is not one number and one known unit; {HELP}")),
        Ok(time) if time > MAX_TIME => Err("the limit is 365 days".into()),
        Ok(time) if time.is_zero() || text.trim().ends_with(char::is_alphabetic) => Ok(time),
        Ok(_) => Err(format!("it has no unit; {HELP}")),
    }
}

/// Reads bytes a second from `10Gbit`, `10Gbps`, `1.25GB` or `1.25 GB/s`.
pub fn bandwidth(text: &str) -> Result<f64, String> {
    const HELP: &str = "write a rate in bits or bytes a second, such as 10Gbit or 1.25GB";
    let text = text.trim();
    let amount = ["/s", "/sec", "ps"].iter().find_map(|end| text.strip_suffix(end)).unwrap_or(text);
    // `gbps` is only ever bits, but a bare `gb` is often meant as bytes.
    if amount == text && text.ends_with('b') && !text.contains(char::is_uppercase) {
        return Err(format!("{text:?} could be bits or bytes; {HELP}"));
    }
    bytes(amount, amount.ends_with('b'), HELP)
}

/// Reads bytes from `1.3GB` or `512MiB`.
pub fn size(text: &str) -> Result<f64, String> {
    // Nobody gives a model's size in bits by a small `b`.
    bytes(text, false, "write a size such as 500MB, 1.3GB or 2GiB")
}

fn bytes(text: &str, b_is_bits: bool, help: &str) -> Result<f64, String> {
    let text = text.trim().to_lowercase();
    let bits = if b_is_bits || text.contains("bit") { 1.0 } else { 8.0 };
    let short =
        ["bits", "bit", "bytes", "byte"].iter().fold(text, |text, name| text.replace(name, "b"));
    match prefixed(&short, ByteSuffix::Require).map(|count| count * bits / 8.0) {
        Some(bytes @ 1.0..=1e15) => Ok(bytes),
        Some(_) => Err("it must be from 1B to 1PB".into()),
        None => Err(format!("this is not a known unit after one number; {help}")),
    }
}

/// A number with or without a letter for its power of 1,000, such as `300B`, `15 T` or `1.4e12`.
pub fn amount(text: &str) -> Option<f64> {
    // A billion is G to an engineer and B to everybody else.
    prefixed(&text.trim().replace(['b', 'B'], "g"), ByteSuffix::Deny)
}

fn prefixed(text: &str, suffix: ByteSuffix) -> Option<f64> {
    // The parser takes no sign, and wants a digit before the point, even in `.5GB`.
    let text = format!("0{}", text.strip_prefix('+').unwrap_or(text));
    Config::new().with_byte_suffix(suffix).parse_size(text).ok().map(|count| count as f64)
}

/// A plain number from `least` to `most`.
pub fn number(text: &str, least: f64, most: f64) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| format!("{text:?} is not a number from {least} to {most}"))
}

/// A whole number from 1 to `MOST`.
pub fn count<const MOST: usize>(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MOST).contains(count));
    count.ok_or_else(|| format!("it must be a whole number from 1 to {MOST}"))
}

/// Bytes in the largest decimal unit that leaves at least 1.
pub fn show_bytes(bytes: f64) -> String {
    indicatif::DecimalBytes(bytes.round() as u64).to_string()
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

/// A number of things, in the singular if it is one.
pub fn show_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A share as a percentage, with so many decimals.
pub fn show_percent(share: f64, decimals: usize) -> String {
    format!("{:.decimals$}%", 100.0 * share)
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
        assert_eq!(size("+2GB"), Ok(2e9));
        assert_eq!((time("10m"), time("0")), (Ok(Duration::from_secs(600)), Ok(Duration::ZERO)));
        assert_eq!([size("1.3GB"), size("1.3gb"), size("2KiB")], [1.3e9, 1.3e9, 2048.0].map(Ok));
    }

    #[test]
    fn every_documented_unit_has_its_factor() {
        let times = ["ns", "us", "µs", "ms", "s", "m", "min", "h", "d"];
        for (unit, nanos) in
            times.into_iter().zip([1.0, 1e3, 1e3, 1e6, 1e9, 6e10, 6e10, 36e11, 864e11])
        {
            assert_eq!(
                time(&format!("2{unit}")),
                Ok(Duration::from_nanos(2 * nanos as u64)),
                "{unit}"
            );
        }
        for (power, prefix) in (1..).zip(["k", "M", "G", "T"]) {
            assert_eq!(size(&format!(".5{prefix}B")), Ok(0.5 * 1000_f64.powi(power)));
            assert_eq!(size(&format!("3 {prefix}iB")), Ok(3.0 * 1024_f64.powi(power)));
            assert_eq!(bandwidth(&format!("8{prefix}bit")), Ok(1000_f64.powi(power)));
        }
        assert_eq!(["300B", "15 T", "1.4e12"].map(amount), [3e11, 15e12, 1.4e12].map(Some));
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
