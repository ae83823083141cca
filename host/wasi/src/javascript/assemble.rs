//! Boots QuickJS with the wrapper, and compiles the snapshot.

use std::sync::Arc;

use handler_wrappers::{JS_SHARED, WASI_JS_BOOT};
use wasmtime::{AsContextMut, Instance, Module, Result, Store, Val, ensure};
use wasmtime_wasi::WasiCtxBuilder;
use wasmtime_wizer::{InstanceState, SnapshotVal, ValType, Wizer};

use super::vm::Vm;
use super::{imports, natives};
use crate::engine;
use crate::state::State;

static QUICKJS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/quickjs.wasm"));
/// Raise it when a change to this file, or to the natives' names, changes the engine.
const RECIPE: &str = "3";
/// What stack traces call the wrapper. `wrappers/wasi/js/host.js` has it too.
const BOOT_FILENAME: &str = "<wrapper>";
/// Half of the stack in the module's memory. The rest is for the code that reports an overflow.
const MAX_STACK: u32 = 512 << 10;

/// All that the engine is made from.
pub(crate) fn inputs() -> Vec<&'static [u8]> {
    [RECIPE, env!("QUICKJS_PIN"), JS_SHARED, WASI_JS_BOOT].map(str::as_bytes).into()
}

/// Gives the compiled engine.
pub(crate) fn assemble(step: &dyn Fn(&str)) -> Result<Vec<u8>> {
    step("starting the interpreter (1 of 2)");
    let snapshot = tokio::runtime::Builder::new_current_thread().build()?.block_on(boot())?;
    step("compiling (2 of 2)");
    engine::on_demand()?.precompile_module(&snapshot)
}

async fn boot() -> Result<Vec<u8>> {
    let wizer = Wizer::new();
    let (context, instrumented) = wizer.instrument(QUICKJS)?;
    let engine = engine::for_booting()?;
    let module = Module::new(&engine, instrumented)?;
    let mut store = State::boot_store(&engine, &mut WasiCtxBuilder::new(), Arc::default());
    let instance = imports::linker(&engine)?.instantiate_async(&mut store, &module).await?;
    store.data_mut().javascript.instance = Some(instance);

    let mut vm = Vm::new(store.as_context_mut())?;
    vm.call::<(), ()>("_initialize", ()).await?;
    ensure!(vm.call::<(), i32>("qjs_init", ()).await? == 0, "QuickJS did not start");
    vm.call::<_, ()>("qjs_set_max_stack_size", MAX_STACK).await?;
    vm.call::<_, ()>("qjs_set_module_loader", 1).await?;
    vm.call::<_, ()>("qjs_set_promise_rejection_handler", 1).await?;

    let natives: u32 = vm.call("qjs_new_object", ()).await?;
    for name in natives::NAMES {
        let address = vm.allocate(name.as_bytes()).await?;
        let function: u32 = vm.call("qjs_new_host_function", (address, name.len() as u32, 0)).await?;
        vm.call::<_, i32>("qjs_set_prop_string", (natives, address, function)).await?;
    }
    let (global, name): (u32, _) = (vm.call("qjs_get_global", ()).await?, vm.allocate(b"__handlerNatives").await?);
    vm.call::<_, i32>("qjs_set_prop_string", (global, name, natives)).await?;

    let script = format!("((require) => {WASI_JS_BOOT})({JS_SHARED})");
    let booted = vm.evaluate(script.as_bytes(), BOOT_FILENAME.as_bytes(), natives::AS_SCRIPT).await?;
    vm.expect(booted).await?;
    vm.call::<(), ()>("qjs_run_gc", ()).await?;
    // A collection writes to every object, and so copies every page of the snapshot. Spare short calls that.
    let allocated: u32 = vm.call("qjs_get_allocated_size", ()).await?;
    vm.call::<_, ()>("qjs_set_gc_threshold", allocated + (2 << 20)).await?;
    wizer.snapshot(&context, &mut Booted { store, instance }).await
}

/// Lets wizer read a booted instance, through the exports that it added.
struct Booted {
    store: Store<State>,
    instance: Instance,
}

impl InstanceState for Booted {
    async fn global_get(&mut self, name: &str, _: ValType) -> SnapshotVal {
        match self.instance.get_global(&mut self.store, name).expect("wizer added it").get(&mut self.store) {
            Val::I32(value) => SnapshotVal::I32(value),
            other => unreachable!("the pinned module's globals are all i32, not {other:?}"),
        }
    }

    async fn memory_contents(&mut self, name: &str, contents: impl FnOnce(&[u8]) + Send) {
        contents(self.instance.get_memory(&mut self.store, name).expect("wizer added it").data(&self.store));
    }
}
