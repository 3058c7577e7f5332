//! RFC 3339 times, accepted and refused as Go does.
//!
//! A control plane's unparsable time ends up in a message that has to match upstream's. `jiff` accepts more
//! forms than Go, and words its errors differently.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

/// The second that Go's zero time falls on, which Kubernetes reads as no time.
const GO_ZERO: i64 = -62_135_596_800;

/// Parses a time to whole seconds. `None` is one of the spellings of "no time".
pub(crate) fn parse(text: &str) -> Result<Option<Timestamp>, String> {
    if text.is_empty() || text == "null" {
        return Ok(None);
    }
    let mut input = Input { text, rest: text };
    let year = input.number("2006", 4)?;
    input.literal("-")?;
    let month = input.bounded("01", "month", 1..=12)?;
    input.literal("-")?;
    let day = input.number("02", 2)?;
    input.literal("T")?;
    let hour = input.bounded("15", "hour", 0..=23)?;
    input.literal(":")?;
    let minute = input.bounded("04", "minute", 0..=59)?;
    input.literal(":")?;
    let second = input.bounded("05", "second", 0..=59)?;
    input.skip_fraction();
    let offset = input.offset()?;
    if !input.rest.is_empty() {
        return Err(format!("parsing time {text:?}: extra text: {:?}", input.rest));
    }
    let civil = DateTime::new(year, month, day as i8, hour, minute, second, 0);
    let civil = civil.map_err(|_| input.out_of_range("day"))?;
    // The last hours of the year 9999 are legal, but beyond what a `Timestamp` holds.
    Ok(offset.to_timestamp(civil).ok().filter(|time| time.as_second() != GO_ZERO))
}

struct Input<'a> {
    text: &'a str,
    rest: &'a str,
}

impl Input<'_> {
    fn mismatch(&self, element: &str) -> String {
        let Self { text, rest } = self;
        format!(
            r#"parsing time {text:?} as "2006-01-02T15:04:05Z07:00": cannot parse {rest:?} as {element:?}"#
        )
    }

    fn out_of_range(&self, what: &str) -> String {
        format!("parsing time {:?}: {what} out of range", self.text)
    }

    fn literal(&mut self, literal: &str) -> Result<(), String> {
        self.rest = self.rest.strip_prefix(literal).ok_or_else(|| self.mismatch(literal))?;
        Ok(())
    }

    fn number(&mut self, element: &str, width: usize) -> Result<i16, String> {
        let number = digits(self.rest.get(..width)).ok_or_else(|| self.mismatch(element))?;
        self.rest = &self.rest[width..];
        Ok(number)
    }

    fn bounded(
        &mut self,
        element: &str,
        what: &str,
        range: std::ops::RangeInclusive<i8>,
    ) -> Result<i8, String> {
        // The hour alone may have one digit.
        let width = if what == "hour" && digits(self.rest.get(..2)).is_none() { 1 } else { 2 };
        let number = self.number(element, width)? as i8;
        if range.contains(&number) { Ok(number) } else { Err(self.out_of_range(what)) }
    }

    fn skip_fraction(&mut self) {
        let is_digit = |c: char| c.is_ascii_digit();
        if let Some(fraction) = self.rest.strip_prefix(['.', ',']).filter(|rest| rest.starts_with(is_digit)) {
            self.rest = fraction.trim_start_matches(is_digit);
        }
    }

    fn offset(&mut self) -> Result<Offset, String> {
        if self.literal("Z").is_ok() {
            return Ok(Offset::UTC);
        }
        let rest = self.rest;
        let (Some(sign @ ("+" | "-")), Some(hours), Some(":"), Some(minutes)) =
            (rest.get(..1), digits(rest.get(1..3)), rest.get(3..4), digits(rest.get(4..6)))
        else {
            return Err(self.mismatch("Z07:00"));
        };
        if minutes > 60 {
            return Err(self.out_of_range("time zone offset minute"));
        }
        self.rest = &rest[6..];
        let seconds = (i32::from(hours) * 60 + i32::from(minutes)) * if sign == "-" { -60 } else { 60 };
        let offset = Offset::from_seconds(seconds).ok().filter(|_| hours <= 24);
        offset.ok_or_else(|| self.out_of_range("time zone offset hour"))
    }
}

fn digits(text: Option<&str>) -> Option<i16> {
    text.filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn times_are_read_to_whole_seconds_in_utc() {
        for text in ["2025-03-04T05:06:07Z", "2025-03-04T5:06:07.999Z", "2025-03-04T03:36:07,1-01:30"] {
            assert_eq!(parse(text).unwrap().unwrap().to_string(), "2025-03-04T05:06:07Z");
        }
        for text in ["", "null", "0001-01-01T00:00:00Z"] {
            assert_eq!(parse(text), Ok(None));
        }
    }

    #[test]
    fn bad_times_are_refused_in_the_words_of_go() {
        let layout = r#" as "2006-01-02T15:04:05Z07:00": cannot parse"#;
        for (text, error) in [
            ("yesterday", format!(r#"{layout} "yesterday" as "2006""#)),
            ("2025-03-04", format!(r#"{layout} "" as "T""#)),
            ("2025-03-04 05:06:07Z", format!(r#"{layout} " 05:06:07Z" as "T""#)),
            ("2025-03-04T05:06:07", format!(r#"{layout} "" as "Z07:00""#)),
            ("2025-13-04T05:06:07Z", ": month out of range".to_owned()),
            ("2025-02-30T05:06:07Z", ": day out of range".to_owned()),
            ("2025-03-04T05:06:07+25:00", ": time zone offset hour out of range".to_owned()),
            ("2025-03-04T05:06:07Zulu", r#": extra text: "ulu""#.to_owned()),
        ] {
            assert_eq!(parse(text), Err(format!("parsing time {text:?}{error}")));
        }
        assert!(parse("202é-03-04T05:06:07Z").is_err());
    }
}
