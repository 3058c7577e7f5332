//! The value of a Kubernetes quantity, whatever its spelling.

const NANOS_PER_MILLI: u128 = 1_000_000;

/// The value in billionths, rounded away from zero. Values beyond 10^29 are all equal.
pub(super) fn nanos(text: &str) -> Option<i128> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if text.is_empty() || fraction.contains('.') {
        return None;
    }
    let (twos, tens) = powers(suffix)?;
    // Digits beyond the 18th of the fraction are far below a billionth.
    let fraction = fraction.get(..18).unwrap_or(fraction);
    let digits = whole.bytes().chain(fraction.bytes());
    let size =
        digits.fold(0_u128, |size, digit| size.saturating_mul(10).saturating_add((digit - b'0').into()));
    let size = size.saturating_mul(1 << twos);
    let tens = i64::from(tens) + 9 - i64::try_from(fraction.len()).ok()?;
    let scale = 10_u128.saturating_pow(u32::try_from(tens.unsigned_abs()).unwrap_or(u32::MAX));
    let size = if tens < 0 { size.div_ceil(scale) } else { size.saturating_mul(scale) };
    let size = i128::try_from(size.min(10_u128.pow(38))).ok()?;
    Some(if text.starts_with('-') { -size } else { size })
}

/// The value in billionths as a list of resources keeps it: rounded up to thousandths.
pub(super) fn resource_nanos(text: &str) -> Option<i128> {
    let value = nanos(text)?;
    Some(i128::try_from(value.unsigned_abs().next_multiple_of(NANOS_PER_MILLI)).ok()? * value.signum())
}

/// The powers of two and of ten that a suffix stands for.
fn powers(suffix: &str) -> Option<(usize, i32)> {
    if let Some(at) = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|known| *known == suffix) {
        return Some((10 * (at + 1), 0));
    }
    let mut decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter().zip((-9..).step_by(3));
    match decimal.find(|(known, _)| *known == suffix) {
        Some((_, tens)) => Some((0, tens)),
        None => Some((0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_value_are_equal() {
        for (one, other) in [
            ("0.1", "100m"),
            ("1000m", "1"),
            ("0.5Gi", "512Mi"),
            ("1024Ki", "1Mi"),
            ("129000000", "129M"),
            ("0.0001", "1m"),
            ("1e3", "1k"),
            ("01", "+1."),
            ("1073741824", "1Gi"),
            ("1E", "1E18"),
        ] {
            assert_eq!(resource_nanos(one).unwrap(), resource_nanos(other).unwrap(), "{one} and {other}");
        }
        assert_eq!(nanos("1.5Ki"), Some(1_536_000_000_000));
        assert_eq!(nanos("-0.0001"), Some(-100_000));
    }

    #[test]
    fn other_text_is_no_quantity() {
        for text in ["", "1K", "1GB", "1 Gi", "1.2.3", "1,5", "1e", "two", "1gi"] {
            assert_eq!(nanos(text), None, "{text}");
        }
    }

    #[test]
    fn extreme_exponents_saturate() {
        assert_eq!(nanos("1e-2000000000"), Some(1));
        assert_eq!(resource_nanos("9e2000000000"), Some(10_i128.pow(38)));
    }
}
