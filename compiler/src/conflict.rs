//! Reduces a set of conflicting demands to the few that cause the conflict, for error messages.

/// Up to this many demands, every subset is tried.
const MAX_EXHAUSTIVE: usize = 8;

/// Given `demands` that conflict, returns a subset that still conflicts and from which no demand
/// can be dropped. Up to `MAX_EXHAUSTIVE` demands, it is also the smallest such subset.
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
    // Dropping large chunks first needs few attempts when only a few demands cause the conflict.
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
