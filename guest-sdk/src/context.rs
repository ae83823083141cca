use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{finite, invoke};

type StandIn = Box<dyn Fn(&str) -> Result<String, String>>;

/// What a handler knows about its call, and its way to the host's functions.
pub struct Context {
    id: String,
    remaining_time: fn() -> Duration,
    call_host: fn(&str, &str) -> Result<String, String>,
    stand_ins: HashMap<String, StandIn>,
}

impl Context {
    pub(crate) fn new(
        id: String,
        remaining_time: fn() -> Duration,
        call_host: fn(&str, &str) -> Result<String, String>,
    ) -> Self {
        Self { id, remaining_time, call_host, stand_ins: HashMap::new() }
    }

    /// A context for unit tests: its id is `test`, a minute always remains, and it has no host functions.
    pub fn for_test() -> Self {
        Self::new("test".into(), || Duration::from_secs(60), |name, _| Err(format!("no host function `{name}`")))
    }

    /// Stands in for the host function `name` in a unit test.
    ///
    /// ```
    /// let context = handler_guest::Context::for_test().with_function("double", |n: u32| Ok(n * 2));
    /// assert_eq!(context.call::<u32>("double", &21).unwrap(), 42);
    /// ```
    #[must_use]
    pub fn with_function<I: DeserializeOwned, O: Serialize>(
        mut self,
        name: &str,
        function: impl Fn(I) -> Result<O, String> + 'static,
    ) -> Self {
        let stand_in = move |json: &str| finite::to_json(&function(invoke::parse(json)?)?, false);
        self.stand_ins.insert(name.into(), Box::new(stand_in));
        self
    }

    /// The call's id, as in its outcome.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The time left until the host ends the call.
    pub fn remaining_time(&self) -> Duration {
        (self.remaining_time)()
    }

    /// Calls a host function and waits for its answer.
    ///
    /// # Errors
    ///
    /// The function was not granted to this call, it failed, or its answer does not fit `O`.
    pub fn call<O: DeserializeOwned>(&self, name: &str, input: &(impl Serialize + ?Sized)) -> Result<O, CallError> {
        let input = finite::to_json(input, false)
            .map_err(|problem| CallError(format!("the input for `{name}` has no JSON form: {problem}")))?;
        let output = match self.stand_ins.get(name) {
            Some(stand_in) => stand_in(&input),
            None => (self.call_host)(name, &input),
        };
        invoke::parse(&output.map_err(CallError)?)
            .map_err(|problem| CallError(format!("the answer of `{name}` does not fit: {problem}")))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Context").field("id", &self.id).finish_non_exhaustive()
    }
}

/// Why [`Context::call`] gave no answer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CallError(String);

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for CallError {}
