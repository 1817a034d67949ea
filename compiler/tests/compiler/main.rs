//! The compiler's tests, as one binary so that they link once.

mod brute;
mod data;
mod front_end;
mod lowering;
mod oracle;
mod planning;
mod properties;
mod puppet;
mod specs;
mod verifying;
mod world;
