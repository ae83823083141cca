//! The host's side of the world in guest-sdk/wit/plugin.wit.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use wasmtime::component::{Component, ComponentExportIndex, ComponentType, InstancePre, Lift, Linker, Lower};
use wasmtime::{Engine, Result, Store, StoreContextMut};

use super::{Unfit, unfit};
use crate::Ending;
use crate::state::State;

pub(super) const EXPORT_PREFIX: &str = "handler:plugin/handler@";
const VERSION: &str = "1.0.0";
const COMPATIBLE_PREFIX: &str = "1.";

#[derive(ComponentType, Lower)]
#[component(record)]
struct Request {
    id: String,
    input: String,
    #[component(name = "nan-null")]
    nan_null: bool,
}

/// As JSON, it is an `error` frame.
#[derive(ComponentType, Lift, Serialize)]
#[component(record)]
struct Failure {
    kind: FailureKind,
    #[component(name = "type-name")]
    #[serde(rename = "type")]
    type_name: Option<String>,
    message: String,
    line: Option<u32>,
    traceback: Option<String>,
}

#[derive(ComponentType, Lift, Serialize, Clone, Copy)]
#[component(enum)]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
#[allow(dead_code, reason = "only guests make these")]
enum FailureKind {
    #[component(name = "exception")]
    Exception,
    #[component(name = "invalid-output")]
    InvalidOutput,
}

impl Failure {
    fn ending(&self) -> Result<Ending> {
        Ok(Ending::Error(serde_json::to_vec(self)?))
    }
}

pub(super) fn add_to_linker(linker: &mut Linker<State>) -> Result<()> {
    let mut host = linker.instance(&format!("handler:plugin/host@{VERSION}"))?;
    host.func_wrap_async("call", |mut store: StoreContextMut<State>, (name, input): (String, String)| {
        Box::new(async move { Ok((call_host(store.data_mut(), &name, &input).await?,)) })
    })?;
    host.func_wrap("remaining-ms", |store: StoreContextMut<State>, (): ()| {
        Ok((store.data().call.deadline.saturating_duration_since(Instant::now()).as_millis() as u64,))
    })?;
    host.func_wrap("abort", |_, (failure,): (Failure,)| -> Result<()> { Err(failure.ending()?.into()) })
}

async fn call_host(state: &mut State, name: &str, input: &str) -> Result<Result<String, String>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "snake_case")]
    enum Reply<'a> {
        Output(#[serde(borrow)] &'a RawValue),
        Error(String),
    }
    let frame = format!(r#"{{"name":{},"input":{input}}}"#, serde_json::to_string(name)?);
    Ok(match serde_json::from_str(&state.answer(frame.as_bytes()).await?)? {
        Reply::Output(output) => Ok(output.get().into()),
        Reply::Error(message) => Err(message),
    })
}

pub(crate) struct World {
    pre: InstancePre<State>,
    handle: ComponentExportIndex,
}

impl World {
    /// `interface` is the export's full name.
    pub(super) fn link(linker: &Linker<State>, component: &Component, interface: &str) -> Result<Self, Unfit> {
        let version = interface.trim_start_matches(EXPORT_PREFIX);
        if !version.starts_with(COMPATIBLE_PREFIX) {
            return Err(Unfit(format!("it is for version {version} of handler:plugin, and this host has {VERSION}")));
        }
        let handle = component
            .get_export_index(None, interface)
            .and_then(|interface| component.get_export_index(Some(&interface), "handle"))
            .ok_or_else(|| Unfit(format!("its {interface} has no `handle`")))?;
        Ok(Self { pre: linker.instantiate_pre(component).map_err(unfit)?, handle })
    }

    pub(super) fn engine(&self) -> &Engine {
        self.pre.engine()
    }

    pub(super) async fn run(&self, mut store: Store<State>) -> Result<Ending> {
        let instance = self.pre.instantiate_async(&mut store).await?;
        let handle = match instance.get_typed_func::<_, (Result<String, Failure>,)>(&mut store, self.handle) {
            Ok(handle) => handle,
            Err(error) => {
                let message = format!("the plugin's `handle` is not the world's: {error:#}");
                return Ok(Ending::Error(serde_json::json!({"kind": "load", "message": message}).to_string().into()));
            }
        };
        let call = &mut store.data_mut().call;
        let input = String::from_utf8(std::mem::take(&mut call.input).into())?;
        let request = Request { id: std::mem::take(&mut call.id), input, nan_null: call.nan_null };
        match handle.call_async(&mut store, (request,)).await?.0 {
            Ok(json) => Ok(store.data().result(json.into())),
            Err(failure) => failure.ending(),
        }
    }
}
