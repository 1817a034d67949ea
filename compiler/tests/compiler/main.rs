//! The compiler's tests, as one binary so that they link once.

mod data;
mod front_end;
mod lowering;
mod oracle;
mod planning;
mod properties;
mod puppet;
mod verifying;
mod world;
