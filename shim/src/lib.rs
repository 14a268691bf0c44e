//! The runc-compatible runtime that adds a GPU slice to a bundle.
