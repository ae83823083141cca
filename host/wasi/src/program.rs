//! Compiled code, linked and ready to be instantiated.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use wasmtime::component::{Component, ResourceTableError};
use wasmtime::{Engine, Module, Precompiled, Result, Trap, WasmBacktrace};
use wasmtime_wasi::I32Exit;

use crate::cache::Artifact;
use crate::javascript::JavaScript;
use crate::plugin::Plugin;
use crate::python::Python;
use crate::state::Remains;
use crate::{Ending, GuestCall, Report, cpu, engine, schedule};

const LARGE_COPY: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Python,
    JavaScript,
    Plugin,
}

/// An interpreter or a plugin, from which every call gets a fresh instance.
pub struct Program {
    kind: Kind,
    artifact: Artifact,
    on_demand: Linked,
    /// `None` if it does not fit the pool.
    pooled: OnceLock<Option<Linked>>,
}

enum Linked {
    Python(Python),
    JavaScript(JavaScript),
    Plugin(Plugin),
}

pub(crate) enum Code {
    Module(Module),
    Component(Component),
}

impl Program {
    pub(crate) fn new(kind: Kind, artifact: Artifact) -> Result<Self> {
        let on_demand = link(engine::on_demand()?, kind, &artifact)?;
        Ok(Self { kind, artifact, on_demand, pooled: OnceLock::new() })
    }

    /// Makes one call. The guest is stopped when `stop` completes or this future is dropped.
    pub async fn run(self: Arc<Self>, call: GuestCall, stop: impl Future<Output = ()>) -> Report {
        let remains = Arc::<Remains>::default();
        let (ending, cpu) = match schedule::run(self.run_guest(call, remains.clone()), stop).await {
            Ok(ran) => (ran.output.unwrap_or(Ending::Stopped), ran.cpu),
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => (Ending::NoThread, None),
            Err(error) => (Ending::Unavailable(format!("cannot run the guest: {error}")), None),
        };
        let command_output = crate::lock(&remains.command_output).take();
        Report { ending, command_output, cpu, peak_memory: remains.memory.load(Ordering::Relaxed) }
    }

    async fn run_guest(self: Arc<Self>, call: GuestCall, remains: Arc<Remains>) -> Ending {
        // Copying into the guest cannot be interrupted.
        if call.input.len() + call.source.len() > LARGE_COPY {
            schedule::leave_callers_thread().await;
        }
        let slot = engine::pool_slot();
        let pooled = if slot.is_some() { self.pooled().await } else { None };
        let linked = pooled.unwrap_or(&self.on_demand);
        match call.cpu_time {
            Some(limit) => cpu::limited(Box::pin(linked.run(call, remains.clone())), limit, &remains.host_cpu).await,
            None => linked.run(call, remains).await,
        }
    }

    async fn pooled(&self) -> Option<&Linked> {
        if self.pooled.get().is_none() {
            schedule::leave_callers_thread().await;
        }
        self.pooled.get_or_init(|| link(engine::pooled()?, self.kind, &self.artifact).ok()).as_ref()
    }
}

impl Linked {
    async fn run(&self, call: GuestCall, remains: Arc<Remains>) -> Ending {
        let ran = match self {
            Self::Python(python) => python.run(call, remains).await,
            Self::JavaScript(javascript) => javascript.run(call, remains).await,
            Self::Plugin(plugin) => plugin.run(call, remains).await,
        };
        ran.unwrap_or_else(explain)
    }
}

fn link(engine: &Engine, kind: Kind, artifact: &Artifact) -> Result<Linked> {
    Ok(match (kind, load(engine, artifact)?) {
        (Kind::Python, Code::Component(component)) => Linked::Python(Python::link(&component)?),
        (Kind::JavaScript, Code::Module(module)) => Linked::JavaScript(JavaScript::link(&module)?),
        (Kind::Plugin, code) => Linked::Plugin(Plugin::link(&code)?),
        _ => wasmtime::bail!("the compiled engine is of the wrong kind"),
    })
}

#[allow(unsafe_code)]
fn load(engine: &Engine, artifact: &Artifact) -> Result<Code> {
    let component = Some(Precompiled::Component);
    // SAFETY: an artifact is wasmtime's own output, from this process or from a cache entry that was found private and
    // whole. Entries are replaced by renaming, so a mapped file never changes.
    unsafe {
        Ok(match artifact {
            Artifact::Memory(code) if Engine::detect_precompiled(code) == component => {
                Code::Component(Component::deserialize(engine, code)?)
            }
            Artifact::Memory(code) => Code::Module(Module::deserialize(engine, code)?),
            Artifact::File(file, path) => match crate::path_to_open_file(file, path) {
                path if Engine::detect_precompiled_file(&path)? == component => {
                    Code::Component(Component::deserialize_file(engine, path)?)
                }
                path => Code::Module(Module::deserialize_file(engine, path)?),
            },
        })
    }
}

/// The ending that an error out of a guest stands for.
fn explain(error: wasmtime::Error) -> Ending {
    let error = match error.downcast::<Ending>() {
        Ok(ending) => return ending,
        Err(error) => error,
    };
    if let Some(exit) = error.downcast_ref::<I32Exit>() {
        return Ending::Exited(exit.0);
    }
    let backtrace = error.downcast_ref::<WasmBacktrace>().map(ToString::to_string);
    let cause = match (error.downcast_ref::<Trap>(), error.downcast_ref::<ResourceTableError>()) {
        (Some(trap), _) => trap.to_string().trim_start_matches("wasm trap: ").into(),
        (_, Some(ResourceTableError::Full)) => "too many files are open".into(),
        // With no guest on the stack, the host failed to make the instance.
        _ if backtrace.is_none() && error.is::<rustix::io::Errno>() => {
            return Ending::Unavailable(format!("cannot start the guest: {error:#}"));
        }
        _ => error.root_cause().to_string(),
    };
    Ending::Trapped { cause, backtrace }
}
