//! The OCI hook that puts the limiter into a container.
