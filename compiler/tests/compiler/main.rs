//! The compiler's tests, as one binary so that they link once.

mod bounds;
mod brute;
mod choosing;
mod clusters;
mod data;
mod edits;
mod external;
mod failover;
mod front_end;
mod lowering;
mod machines;
mod oracle;
mod parameters;
mod planning;
mod properties;
mod puppet;
mod restarts;
mod rollouts;
mod schema;
mod secrets;
mod sites;
mod specs;
mod verifying;
mod volumes;
mod withdrawals;
mod world;
