//! RFC 3339 times, as Kubernetes reads them.

use jiff::{Timestamp, fmt::strtime};

/// The second that Go's zero time falls on, which Kubernetes reads as no time.
pub(crate) const GO_ZERO: Timestamp = Timestamp::constant(-62_135_596_800, 0);

/// Parses a time to whole seconds. `None` is one of the spellings of "no time".
///
/// `Timestamp`'s own parser accepts forms that upstream refuses, such as a space for the `T`. One bad time
/// voids all of a control plane's conditions, so this format stays close to upstream's.
pub(crate) fn parse(text: &str) -> Result<Option<Timestamp>, jiff::Error> {
    if text.is_empty() || text == "null" {
        return Ok(None);
    }
    let text = text.replace(',', ".").replace('Z', "+00:00");
    let mut time = strtime::parse("%Y-%m-%dT%H:%M:%S%.f%:z", text)?;
    if time.offset().is_some_and(|offset| offset.seconds().abs() >= 25 * 3600) {
        return Err(jiff::Error::from_args(format_args!("the offset is out of range")));
    }
    time.set_subsec_nanosecond(None)?;
    // An impossible date is an error. The end of the year 9999 is legal, but too late for a `Timestamp`.
    time.to_datetime()?;
    Ok(time.to_timestamp().ok().filter(|time| *time != GO_ZERO))
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn times_are_read_to_whole_seconds_in_utc() {
        for text in ["2025-03-04T05:06:07Z", "2025-03-04T5:06:07.999Z", "2025-03-04T03:36:07,1-01:30"] {
            assert_eq!(parse(text).unwrap().unwrap().to_string(), "2025-03-04T05:06:07Z");
        }
        for text in ["", "null", "0001-01-01T00:00:00Z", "9999-12-31T23:59:59Z"] {
            assert_eq!(parse(text).unwrap(), None);
        }
    }

    #[test]
    fn times_that_go_refuses_are_refused() {
        for text in [
            "yesterday",
            "2025-03-04",
            "2025-03-04 05:06:07Z",
            "2025-03-04t05:06:07z",
            "2025-03-04T05:06Z",
            "2025-03-04T05:06:07",
            "2025-13-04T05:06:07Z",
            "2025-02-30T05:06:07Z",
            "2025-03-04T05:06:07+0100",
            "2025-03-04T05:06:07+25:00",
            "2025-03-04T05:06:07Zulu",
            "202é-03-04T05:06:07Z",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
