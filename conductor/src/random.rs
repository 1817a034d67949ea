//! Unpredictable text for ids, seeds and secrets.

/// Returns `16 * blocks` hex digits from a cryptographically secure generator.
pub(crate) fn hex(blocks: usize) -> String {
    (0..blocks).map(|_| format!("{:016x}", rand::random::<u64>())).collect()
}
