//! One call: JSON in, the author's function, JSON out.
#![cfg_attr(not(target_family = "wasm"), allow(dead_code, reason = "only tests make calls natively"))]

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Context, finite};

/// A function that can be exported. `Shape` tells its two forms apart.
#[diagnostic::on_unimplemented(
    message = "this function cannot be a plugin's handler",
    note = "it must be `fn(I) -> Result<O, E>` or `fn(I, &Context) -> Result<O, E>`",
    note = "`I` must be `DeserializeOwned`, `O` must be `Serialize` and `E` must be `Display`"
)]
#[allow(missing_docs, reason = "not part of the API")]
pub trait Handler<Shape> {
    type Input: DeserializeOwned;
    type Output: Serialize;
    type Error: Display;

    fn handle(self, input: Self::Input, context: &Context) -> Result<Self::Output, Self::Error>;
}

impl<F: FnOnce(I) -> Result<O, E>, I: DeserializeOwned, O: Serialize, E: Display> Handler<(I,)> for F {
    type Input = I;
    type Output = O;
    type Error = E;

    fn handle(self, input: I, _: &Context) -> Result<O, E> {
        self(input)
    }
}

impl<F, I: DeserializeOwned, O: Serialize, E: Display> Handler<(I, Context)> for F
where
    F: FnOnce(I, &Context) -> Result<O, E>,
{
    type Input = I;
    type Output = O;
    type Error = E;

    fn handle(self, input: I, context: &Context) -> Result<O, E> {
        self(input, context)
    }
}

/// Compiles only for a function that can be exported.
pub fn check<Shape>(_: impl Handler<Shape>) {}

#[derive(Debug, PartialEq)]
pub(crate) enum Fault {
    Exception { type_name: &'static str, message: String },
    InvalidOutput(String),
}

pub(crate) fn invoke<Shape, H: Handler<Shape>>(
    handler: H,
    input: &str,
    context: &Context,
    nan_null: bool,
) -> Result<String, Fault> {
    let input = parse(input).map_err(|problem| Fault::Exception {
        type_name: "InvalidInput",
        message: format!("the input does not fit the plugin: {problem}"),
    })?;
    // The alternate form makes error types such as anyhow's name their causes.
    let output = handler
        .handle(input, context)
        .map_err(|error| Fault::Exception { type_name: short_name::<H::Error>(), message: format!("{error:#}") })?;
    finite::to_json(&output, nan_null)
        .map_err(|problem| Fault::InvalidOutput(format!("the result has no JSON form: {problem}")))
}

/// Reads JSON; an error names the path to the value that does not fit.
pub(crate) fn parse<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    let mut reader = serde_json::Deserializer::from_str(json);
    serde_path_to_error::deserialize(&mut reader).map_err(|error| error.to_string())
}

/// The type's own name, or `Error` for the types that only carry a message.
fn short_name<T>() -> &'static str {
    let path = std::any::type_name::<T>().split('<').next().unwrap_or_default();
    match path.rsplit("::").next().unwrap_or_default() {
        "String" | "&str" | "Box" | "Cow" => "Error",
        name => name,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn run<Shape>(handler: impl Handler<Shape>, input: &str) -> Result<String, Fault> {
        invoke(handler, input, &Context::for_test(), false)
    }

    #[test]
    fn an_error_keeps_its_type_and_message() {
        let fault = run(|text: String| text.parse::<u8>(), r#""x""#);
        let message = "invalid digit found in string".into();
        assert_eq!(fault, Err(Fault::Exception { type_name: "ParseIntError", message }));
    }

    #[test]
    fn an_input_that_does_not_fit_is_named_by_its_path() {
        let fault = run(|_: BTreeMap<String, Vec<u8>>| Ok::<_, String>(()), r#"{"sizes": [1, "two"]}"#);
        let Err(Fault::Exception { type_name: "InvalidInput", message }) = fault else { panic!("{fault:?}") };
        assert!(message.contains("sizes[1]: invalid type"), "{message}");
    }

    #[test]
    fn nan_fails_unless_null_was_asked_for() {
        let handler = |(): ()| Ok::<_, String>(BTreeMap::from([("rows", [Some(1.5), None, Some(f64::NAN)])]));
        let message = "the result has no JSON form: rows[2]: NaN is not a JSON number".into();
        assert_eq!(run(handler, "null"), Err(Fault::InvalidOutput(message)));
        assert_eq!(invoke(handler, "null", &Context::for_test(), true).unwrap(), r#"{"rows":[1.5,null,null]}"#);
    }
}
