//! Detects values that would change if they were read as numbers. A commit id or a telephone number
//! can look like a number, and a double holds only about 17 digits.

use serde_json::Number;

/// Git abbreviates commit ids to this length. A real number such as `1e6` is usually shorter.
const MIN_COMMIT_ID_LEN: usize = 7;

/// Explains why `number` may not mean what was `written`, as a phrase to follow the value.
pub(super) fn ambiguity(written: &str, number: &Number) -> Option<&'static str> {
    let unsigned = written.strip_prefix('-').unwrap_or(written);
    let is_decimal = unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.')
        && unsigned.chars().all(|c| c.is_ascii_digit() || ".eE+-".contains(c));
    let may_be_id = written.len() >= MIN_COMMIT_ID_LEN
        && written.contains(['e', 'E'])
        && written.chars().all(|c| c.is_ascii_hexdigit());
    if !is_decimal || may_be_id {
        return Some("could be a number or text");
    }
    (!keeps_digits(written, number))
        .then_some("has more digits, or is smaller, than a number can hold")
}

/// Whether `number` has every digit of the decimal text that it was read from.
pub fn keeps_digits(written: &str, number: &Number) -> bool {
    // Many programs print a double with 17 digits, even if fewer would identify the same value.
    let with_17_digits = number.as_f64().filter(|_| number.is_f64()).map(|it| format!("{it:.16e}"));
    let is_same = |printed: String| significant_digits(&printed) == significant_digits(written);
    is_same(number.to_string()) || with_17_digits.is_some_and(is_same)
}

/// The digits of a decimal number, without its exponent and the zeros at either end.
fn significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['-', '.'], "").trim_matches('0').into()
}
