//! How SQLite holds a value: with a checksum, since its own check does not look into values.
//!
//! A large one is an LZ4 frame. Packing a plan costs far less than writing all its pages. MongoDB
//! holds large values in the same way.

use std::io::{self, Read, Write};

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use twox_hash::XxHash32;

pub(super) const LARGE: usize = 1 << 20;
/// What every frame starts with.
const FRAME: [u8; 4] = [0x04, 0x22, 0x4d, 0x18];
/// What comes before the checksum of a small value.
const SUMMED: [u8; 4] = *b"\0sum";

fn checksum(value: &[u8]) -> [u8; 4] {
    XxHash32::oneshot(0, value).to_be_bytes()
}

pub(super) fn pack(value: &[u8]) -> io::Result<Vec<u8>> {
    if value.len() < LARGE {
        return Ok([&SUMMED, &checksum(value), value].concat());
    }
    let form = FrameInfo::new().block_size(BlockSize::Max256KB).block_checksums(true);
    let mut encoder = FrameEncoder::with_frame_info(form, Vec::new());
    encoder.write_all(value)?;
    Ok(encoder.finish()?)
}

/// Format 1 also allows a bare value.
pub(super) fn unpack(kept: &[u8]) -> io::Result<Vec<u8>> {
    if let Some(rest) = kept.strip_prefix(&SUMMED) {
        return match rest.split_first_chunk() {
            Some((sum, value)) if *sum == checksum(value) => Ok(value.into()),
            _ => Err(io::Error::other("a record does not match its checksum")),
        };
    }
    if !kept.starts_with(&FRAME) {
        return Ok(kept.into());
    }
    let mut value = Vec::new();
    FrameDecoder::new(kept).read_to_end(&mut value)?;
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
        for value in [&b""[..], b"{}", &FRAME, &SUMMED, &small, &frame, &large] {
            assert!(unpack(&pack(value).unwrap()).unwrap() == value);
        }
        for mut kept in [small, frame] {
            let message = kept.windows(4).position(|it| it == b"role").unwrap();
            kept[message] = b'h';
            assert!(unpack(&kept).is_err());
        }
    }

    #[test]
    fn small_values_of_format_1_open() {
        for kept in [&b"abc"[..], b"\0sum\x32\xd1\x53\xffabc"] {
            assert_eq!(unpack(kept).unwrap(), b"abc");
        }
    }
}
