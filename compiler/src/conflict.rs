//! Narrowing demands that cannot all be met down to the few that are to blame.

/// Trying every smaller subset is worth it up to this many demands.
const MAX_EXHAUSTIVE: usize = 8;

/// A subset of `demands`, which conflict, that still does, and would not without any one of them.
/// Of few demands, no smaller subset conflicts.
pub(crate) fn smallest<T: Clone>(demands: &[T], mut conflict: impl FnMut(&[T]) -> bool) -> Vec<T> {
    if demands.len() <= MAX_EXHAUSTIVE {
        let mut subsets: Vec<u32> = (0..(1 << demands.len()) - 1).collect();
        subsets.sort_by_key(|subset| subset.count_ones());
        let members = |subset: u32| -> Vec<T> {
            let chosen = demands.iter().enumerate().filter(|(nth, _)| subset >> nth & 1 == 1);
            chosen.map(|(_, demand)| demand.clone()).collect()
        };
        let found = subsets.into_iter().map(members).find(|subset| conflict(subset));
        return found.unwrap_or(demands.to_vec());
    }
    // Dropping halves before single demands takes few tries when few of many are to blame.
    let (mut kept, mut chunk) = (demands.to_vec(), demands.len());
    while chunk > 1 {
        chunk = chunk.div_ceil(2);
        let mut at = 0;
        while at < kept.len() {
            let without = [&kept[..at], &kept[(at + chunk).min(kept.len())..]].concat();
            if conflict(&without) { kept = without } else { at += chunk }
        }
    }
    kept
}
