//! Write a WebAssembly plugin for `handler` as one ordinary Rust function.
//!
//! ```
//! fn total(prices: Vec<u64>) -> Result<u64, String> {
//!     prices.into_iter().try_fold(0, u64::checked_add).ok_or("the total is too large".into())
//! }
//!
//! handler_guest::export!(total);
//! # assert_eq!(total(vec![2, 3]), Ok(5));
//! ```
//!
//! Give the crate `crate-type = ["cdylib"]` and build it with `cargo build --release --target wasm32-wasip2`.
//! On any other target the function is only type-checked, so `cargo test` can call it as usual.

mod context;
mod finite;
mod invoke;
#[cfg(target_family = "wasm")]
mod wasm;

pub use context::{CallError, Context};

/// What [`export!`] expands to. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::invoke::{Handler, check};
    #[cfg(target_family = "wasm")]
    pub use crate::wasm::{Failure, Guest, Request, bindings, serve};
}

/// Makes a function the plugin's handler. Use it once in a crate.
///
/// The function is `fn(I) -> Result<O, E>` or `fn(I, &Context) -> Result<O, E>`, where `I` is
/// [`DeserializeOwned`](serde::de::DeserializeOwned), `O` is [`Serialize`](serde::Serialize) and `E` is
/// [`Display`](std::fmt::Display). An `Err`, a panic or an input that does not fit `I` ends the call as an
/// `exception` with its message.
#[macro_export]
macro_rules! export {
    ($handler:path) => {
        #[cfg(target_family = "wasm")]
        const _: () = {
            struct ExportedPlugin;

            impl $crate::__private::Guest for ExportedPlugin {
                fn handle(
                    request: $crate::__private::Request,
                ) -> ::core::result::Result<::std::string::String, $crate::__private::Failure> {
                    $crate::__private::serve($handler, request)
                }
            }

    $crate::__private::bindings::export_plugin!(ExportedPlugin with_types_in $crate::__private::bindings);
        };

        #[cfg(not(target_family = "wasm"))]
        const _: fn() = || $crate::__private::check($handler);
    };
}
