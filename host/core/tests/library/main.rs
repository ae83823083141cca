//! The library's tests, in one binary to keep the build short.

mod calls;
mod support;
mod warm;
