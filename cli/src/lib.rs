//! Share an NVIDIA GPU between containers, with memory and compute limits that hold.
