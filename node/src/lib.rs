//! The host's model: requests, GPUs, placement and the record of slices.
