//! How SQLite holds a value: with a checksum, since its own check does not look into values.
//!
//! A large one is an LZ4 frame. Packing a plan costs far less than writing all its pages. MongoDB
//! holds large values in the same way.

use std::io::{self, Read, Write};

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use twox_hash::XxHash32;

pub(super) const LARGE: usize = 1 << 20;
/// What every frame starts with.
const LZ4_MAGIC: [u8; 4] = [0x04, 0x22, 0x4d, 0x18];
/// What comes before the checksum of a small value.
const CHECKSUM_PREFIX: [u8; 4] = *b"\0sum";

fn checksum(value: &[u8]) -> [u8; 4] {
    XxHash32::oneshot(0, value).to_be_bytes()
}

pub(super) fn pack(value: &[u8]) -> io::Result<Vec<u8>> {
    if value.len() < LARGE {
        return Ok([&CHECKSUM_PREFIX, &checksum(value), value].concat());
    }
    let form = FrameInfo::new().block_size(BlockSize::Max256KB).block_checksums(true);
    let mut encoder = FrameEncoder::with_frame_info(form, Vec::new());
    encoder.write_all(value)?;
    Ok(encoder.finish()?)
}

/// Format 1 also allows a bare value.
pub(super) fn unpack(stored: &[u8]) -> io::Result<Vec<u8>> {
    if let Some(rest) = stored.strip_prefix(&CHECKSUM_PREFIX) {
        return match rest.split_first_chunk() {
            Some((sum, value)) if *sum == checksum(value) => Ok(value.into()),
            _ => Err(io::Error::other("a record does not match its checksum")),
        };
    }
    if !stored.starts_with(&LZ4_MAGIC) {
        return Ok(stored.into());
    }
    let mut value = Vec::new();
    FrameDecoder::new(stored).read_to_end(&mut value)?;
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_value_comes_back_and_a_changed_one_is_refused() {
        let large = b"role ".repeat(LARGE);
        let (small, frame) = (pack(b"role").unwrap(), pack(&large).unwrap());
        assert!(frame.len() < LARGE);
        for value in [&b""[..], b"{}", &LZ4_MAGIC, &CHECKSUM_PREFIX, &small, &frame, &large] {
            assert!(unpack(&pack(value).unwrap()).unwrap() == value);
        }
        for mut stored in [small, frame] {
            let message = stored.windows(4).position(|it| it == b"role").unwrap();
            stored[message] = b'h';
            assert!(unpack(&stored).is_err());
        }
    }

    #[test]
    fn small_values_of_format_1_open() {
        for stored in [&b"abc"[..], b"\0sum\x32\xd1\x53\xffabc"] {
            assert_eq!(unpack(stored).unwrap(), b"abc");
        }
    }
}
