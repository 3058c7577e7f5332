//! What a YAML scalar means to the kubelet, which follows YAML 1.1.

use base64::Engine;
use serde_json::Value;

/// The value of a scalar without quotes or tag.
pub(super) fn plain(text: &str) -> Result<Value, &'static str> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => false.into(),
        _ if matches!(text, ".nan" | ".NaN" | ".NAN")
            || matches!(unsigned(text), ".inf" | ".Inf" | ".INF") =>
        {
            return Err("a number that is not finite");
        }
        _ => number(text).unwrap_or_else(|| text.into()),
    })
}

/// The value of a scalar tagged `!!name`. Tags that mean nothing give a string.
pub(super) fn tagged(name: &str, text: &str) -> Result<Value, &'static str> {
    let fits: fn(&Value) -> bool = match name {
        "null" => Value::is_null,
        "bool" => Value::is_boolean,
        "int" => |value| value.is_i64() || value.is_u64(),
        "float" => Value::is_number,
        "binary" => {
            let bytes = base64::engine::general_purpose::STANDARD.decode(text.replace(['\r', '\n'], ""));
            return Ok(String::from_utf8_lossy(&bytes.map_err(|_| "!!binary that is not base64")?).into());
        }
        _ => return Ok(text.into()),
    };
    Some(plain(text)?).filter(fits).ok_or("a value that does not fit its tag")
}

fn unsigned(text: &str) -> &str {
    text.strip_prefix(['+', '-']).unwrap_or(text)
}

fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let text = text.replace('_', "");
    integer(&text).or_else(|| float(&text))
}

fn integer(text: &str) -> Option<Value> {
    let (radix, digits) = match unsigned(text).as_bytes() {
        [b'0', b'x' | b'X', digits @ ..] => (16, digits),
        [b'0', b'o' | b'O', digits @ ..] => (8, digits),
        [b'0', b'b' | b'B', digits @ ..] => (2, digits),
        digits @ [b'0', ..] => (8, digits),
        digits => (10, digits),
    };
    let digits = str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?;
    let size = u64::from_str_radix(digits, radix).ok()?;
    if text.starts_with('-') { 0_i64.checked_sub_unsigned(size).map(Value::from) } else { Some(size.into()) }
}

/// The kubelet passes YAML through JSON text, so `8080.0` arrives as an integer.
fn float(text: &str) -> Option<Value> {
    let value = text.parse::<f64>().ok().filter(|value| value.is_finite())?;
    Some(value.to_string().parse::<i64>().map_or_else(|_| value.into(), Value::from))
}
