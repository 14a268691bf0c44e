//! The limiter against a mock driver: random sequences of requests, and the cases that are worth a name.

mod cases;
mod driver;
mod sequences;
mod slice;
mod wire;
