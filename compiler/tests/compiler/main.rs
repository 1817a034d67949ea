//! The compiler's tests, as one binary so that they link once.

mod bounds;
mod brute;
mod choosing;
mod data;
mod edits;
mod front_end;
mod lowering;
mod oracle;
mod parameters;
mod planning;
mod properties;
mod puppet;
mod rollouts;
mod specs;
mod verifying;
mod world;
