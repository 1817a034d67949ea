//! Decodes a file's bytes, in any encoding that editors commonly save.

use crate::diagnostic::{Diagnostic, Source, Span};

/// Reads UTF-8 or UTF-16, with or without a byte-order mark.
pub fn decode(name: &str, bytes: &[u8]) -> Result<Source, Box<Diagnostic>> {
    super::parse::check_size(name, bytes.len())?;
    let text = match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [1..=0x7F, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0, 1..=0x7F, ..] => utf16(bytes, u16::from_be_bytes),
        _ => {
            let bytes = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes);
            String::from_utf8(bytes.into()).map_err(|_| String::from_utf8_lossy(bytes).into())
        }
    };
    text.map(|text| Source::new(name, text)).map_err(|lossy| {
        let start = lossy.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        let source = Source::new(name, lossy);
        let message = "this is neither UTF-8 nor UTF-16".into();
        let error = Diagnostic::error(&source, "encoding", Span { start, end: start }, message);
        Box::new(error.and_help("save the file as UTF-8"))
    })
}

/// The error holds the text with replacement characters, so that a diagnostic can point into it.
fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, odd) = bytes.as_chunks::<2>();
    let units: Vec<u16> = pairs.iter().map(|&pair| unit(pair)).collect();
    match String::from_utf16(&units) {
        Ok(text) if odd.is_empty() => Ok(text),
        _ => Err(String::from_utf16_lossy(&units)),
    }
}
