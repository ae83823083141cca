//! Part of `handler`.
