//! The embedder's functions that handlers may call.

use std::collections::HashMap;
use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Json;

type Function = Arc<dyn Fn(Json) -> BoxFuture<'static, Result<Json, String>> + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Functions(HashMap<String, Function>);

impl Functions {
    pub(crate) fn register<I, O, E, F>(&mut self, name: String, function: impl Fn(I) -> F + Send + Sync + 'static)
    where
        I: DeserializeOwned,
        O: Serialize,
        E: Display,
        F: Future<Output = Result<O, E>> + Send + 'static,
    {
        let erased = move |input: Json| {
            let running = serde_json::from_str(input.as_str()).map(&function);
            async move {
                let running = running.map_err(|why| format!("the argument does not fit: {why}"))?;
                let output = running.await.map_err(|why| why.to_string())?;
                Json::from_value(&output).map_err(|why| why.message)
            }
            .boxed()
        };
        self.0.insert(name, Arc::new(erased));
    }

    /// Those of the functions that a request allows.
    pub(crate) fn only(&self, names: &[String]) -> Self {
        Self(names.iter().filter_map(|name| Some((name.clone(), self.0.get(name)?.clone()))).collect())
    }

    /// These and `more`, which win.
    pub(crate) fn with(mut self, more: &Self) -> Self {
        self.0.extend(more.0.iter().map(|(name, function)| (name.clone(), function.clone())));
        self
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Calls a function. The error is a message for the handler.
    pub(crate) async fn call(&self, name: &str, input: Json) -> Result<Json, String> {
        let function =
            self.0.get(name).ok_or_else(|| format!("the host function {name:?} is not granted to this call"))?;
        let running = AssertUnwindSafe(async { function(input).await }).catch_unwind();
        running.await.unwrap_or_else(|_| Err(format!("the host function {name:?} panicked")))
    }

    /// Answers the payload of a `call` frame with that of a `reply` frame.
    pub(crate) async fn answer(&self, payload: &[u8]) -> String {
        #[derive(Deserialize)]
        struct CallFrame {
            name: String,
            input: Json,
        }
        let result = match serde_json::from_slice::<CallFrame>(payload) {
            Ok(call) => self.call(&call.name, call.input).await,
            Err(why) => Err(format!("the call is malformed: {why}")),
        };
        match result {
            Ok(output) => format!(r#"{{"output":{output}}}"#),
            Err(message) => serde_json::json!({ "error": message }).to_string(),
        }
    }
}
