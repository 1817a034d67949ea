//! Tests the MongoDB store on real replica sets.

mod failover;
mod rekey;
mod replica_set;
mod store;
