//! Unpredictable text for ids, seeds and secrets.

/// Returns 16 hex digits for each of `numbers`, from a cryptographically secure generator.
pub(crate) fn hex(numbers: usize) -> String {
    (0..numbers).map(|_| format!("{:016x}", rand::random::<u64>())).collect()
}
