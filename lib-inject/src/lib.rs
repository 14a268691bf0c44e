//! The limiter, preloaded into every process of a container.
