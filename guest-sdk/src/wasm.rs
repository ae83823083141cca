//! The component's side of the WIT world.

use std::panic::PanicHookInfo;
use std::time::Duration;

use bindings::exports::handler::plugin::handler as exported;
use bindings::handler::plugin::host::{self, FailureKind};
pub use exported::{Guest, Request};
pub use host::Failure;

use crate::Context;
use crate::invoke::{Fault, Handler, invoke};

#[allow(missing_docs, unsafe_code, unreachable_pub, reason = "generated")]
pub mod bindings {
    wit_bindgen::generate!({ world: "plugin", pub_export_macro: true, export_macro_name: "export_plugin" });
}

/// Answers the host's request with `handler`.
pub fn serve<Shape>(handler: impl Handler<Shape>, request: Request) -> Result<String, Failure> {
    std::panic::set_hook(Box::new(report_panic));
    let context = Context::new(request.id, || Duration::from_millis(host::remaining_ms()), host::call);
    let result = invoke(handler, &request.input, &context, request.nan_null);
    flush_logs();
    result.map_err(|fault| {
        let (kind, type_name, message) = match fault {
            Fault::Exception { type_name, message } => (FailureKind::Exception, Some(type_name.into()), message),
            Fault::InvalidOutput(message) => (FailureKind::InvalidOutput, None, message),
        };
        Failure { kind, type_name, message, line: None, traceback: None }
    })
}

/// A panic cannot unwind in WebAssembly, and the trap that follows it carries no message.
fn report_panic(panic: &PanicHookInfo) {
    flush_logs();
    host::abort(&Failure {
        kind: FailureKind::Exception,
        type_name: Some("panic".into()),
        message: panic.payload_as_str().unwrap_or("the plugin panicked").into(),
        line: panic.location().map(|place| place.line()),
        traceback: Some(panic.to_string()),
    });
}

/// Sends a last line that has no line end.
fn flush_logs() {
    let _ = std::io::Write::flush(&mut std::io::stdout());
}
