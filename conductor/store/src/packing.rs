//! Encodes values with a checksum, because SQLite's integrity check does not cover their contents.
//!
//! A large value becomes an LZ4 frame, in MongoDB too. Compressing a plan takes far less time than
//! writing it uncompressed.

use std::io::{self, Read, Write};

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use twox_hash::XxHash32;

pub(super) const LARGE: usize = 1 << 20;
const LZ4_MAGIC: [u8; 4] = [0x04, 0x22, 0x4d, 0x18];
/// A small value is stored as this prefix, its checksum and its bytes.
const CHECKSUM_PREFIX: [u8; 4] = *b"\0sum";

fn checksum(value: &[u8]) -> [u8; 4] {
    XxHash32::oneshot(0, value).to_be_bytes()
}

pub(super) fn pack(value: &[u8]) -> io::Result<Vec<u8>> {
    if value.len() < LARGE {
        return Ok([&CHECKSUM_PREFIX, &checksum(value), value].concat());
    }
    let info = FrameInfo::new().block_size(BlockSize::Max256KB).block_checksums(true);
    let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
    encoder.write_all(value)?;
    Ok(encoder.finish()?)
}

/// Also accepts a value without a checksum, which format 1 allowed.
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
            let offset = stored.windows(4).position(|it| it == b"role").unwrap();
            stored[offset] = b'h';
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
