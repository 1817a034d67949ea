//! Tests the MongoDB store on real replica sets.

mod failover;
mod replica_set;
mod store;
