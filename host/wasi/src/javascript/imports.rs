//! The functions that quickjs.wasm imports. Its few WASI calls are answered here, as it needs no context for them.

use std::time::{Duration, SystemTime};

use wasmtime::{AsContextMut, Caller, Engine, Linker, Result, ensure};

use super::natives;
use super::vm::{Value, Vm};
use crate::engine::MAX_NESTING;
use crate::state::State;

const WASI: &str = "wasi_snapshot_preview1";
const SUCCESS: u32 = 0;
const NOT_SUPPORTED: u32 = 58;
const WALL_CLOCK: u32 = 0;

type Guest<'a> = Caller<'a, State>;

/// Defines an import that calls back into the guest, which takes one more stack while it runs.
macro_rules! reentrant {
    ($linker:ident, $name:literal, |$vm:ident, $parameters:tt: $types:ty| $body:expr) => {
        $linker.func_wrap_async("env", $name, |mut guest: Guest, $parameters: $types| {
            Box::new(async move {
                let mut $vm = Vm::new(guest.as_context_mut())?;
                $vm.state().javascript.nesting += 1;
                ensure!($vm.state().javascript.nesting < MAX_NESTING, "calls to the host are nested too deep");
                let answer = $body;
                $vm.state().javascript.nesting -= 1;
                Ok(answer)
            })
        })?
    };
}

pub(super) fn linker(engine: &Engine) -> Result<Linker<State>> {
    let mut linker = Linker::new(engine);
    reentrant!(linker, "host_call", |vm, (name, name_len, _this, count, list): (u32, u32, u32, u32, u32)| {
        let name = String::from_utf8_lossy(vm.read(name, name_len.min(32))?).into_owned();
        let arguments: Vec<_> = vm.read_words(list, count.min(8))?.into_iter().map(Value).collect();
        natives::call(&mut vm, &name, &arguments).await?.map_or(0, |value| value.0)
    });
    reentrant!(linker, "host_promise_rejection", |vm, (promise, reason, handled): (u32, u32, u32)| {
        vm.notify(if handled == 0 { "rejected" } else { "handled" }, &[Value(promise), Value(reason)]).await?
    });
    reentrant!(linker, "host_module_normalize", |vm, (importer, specifier): (u32, u32)| {
        ask_for_text(&mut vm, "resolve", &[importer, specifier]).await?.map_or(0, |(address, _)| address)
    });
    reentrant!(linker, "host_module_load", |vm, (name, len_out): (u32, u32)| {
        let (address, len) = ask_for_text(&mut vm, "load", &[name]).await?.unwrap_or_default();
        vm.write(len_out, &len.to_le_bytes())?;
        address
    });
    // Epochs interrupt the guest, and its local time is UTC.
    linker.func_wrap("env", "host_interrupt", || 0)?;
    linker.func_wrap("env", "host_get_timezone_offset", |_: u32, _: u32| 0)?;

    linker.func_wrap(WASI, "clock_time_get", |mut guest: Guest, clock: u32, _: u64, out: u32| {
        let time = match guest.data().javascript.started {
            _ if clock == WALL_CLOCK => SystemTime::UNIX_EPOCH.elapsed()?,
            started => started.map_or(Duration::ZERO, |started| started.elapsed()),
        };
        Vm::new(guest.as_context_mut())?.write(out, &(time.as_nanos() as u64).to_le_bytes()).map(|()| SUCCESS)
    })?;
    linker.func_wrap(WASI, "random_get", |mut guest: Guest, out: u32, len: u32| {
        Vm::new(guest.as_context_mut())?.write(out, &natives::random_bytes(len as usize)?).map(|()| SUCCESS)
    })?;
    // Only the engine's debugging aids use descriptors.
    linker.func_wrap(WASI, "fd_close", |_: u32| NOT_SUPPORTED)?;
    linker.func_wrap(WASI, "fd_fdstat_get", |_: u32, _: u32| NOT_SUPPORTED)?;
    linker.func_wrap(WASI, "fd_seek", |_: u32, _: i64, _: u32, _: u32| NOT_SUPPORTED)?;
    linker.func_wrap(WASI, "fd_write", |_: u32, _: u32, _: u32, _: u32| NOT_SUPPORTED)?;
    Ok(linker)
}

/// Passes C strings to the boot script, and gives the address and length of its answer, or none if it threw.
async fn ask_for_text(vm: &mut Vm<'_>, operation: &str, strings: &[u32]) -> Result<Option<(u32, u32)>> {
    let mut arguments = Vec::new();
    for address in strings {
        let text = vm.read_c_string(*address)?;
        let Some(argument) = vm.new_string(&text).await? else { return Ok(None) };
        arguments.push(argument);
    }
    let Some(answer) = vm.dispatch(operation, &arguments).await? else { return Ok(None) };
    let text = vm.text(answer).await?;
    vm.free(answer).await?;
    Ok(Some((vm.allocate(&text).await?, text.len() as u32)))
}
