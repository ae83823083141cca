//! Links CPython's libraries into a component, boots it, and compiles the snapshot.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use handler_wrappers::{File, PYTHON_SHARED, WASI_PYTHON_BOOT, WASI_PYTHON_FILES};
use wasmtime::component::{Component, Instance, Lift, Linker, WasmList};
use wasmtime::{Result, Store, ensure, format_err};
use wasmtime_wasi::{FsPerms, WasiCtxBuilder};
use wasmtime_wizer::{ComponentInstanceState, Wizer};
use wit_component::StringEncoding;

use crate::engine;
use crate::state::{BootLog, State};

macro_rules! ingredients {
    ($($name:literal),*) => { [$(include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".zst"))),*] };
}

/// Each comes before those that it uses.
static LIBRARIES: [&[u8]; 5] = ingredients![
    "libpython3.14.so",
    "libwasi-emulated-getpid.so",
    "libwasi-emulated-process-clocks.so",
    "libwasi-emulated-signal.so",
    "libc.so"
];
static STANDARD_LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/python-lib.tar.zst"));
const GLUE: &str = include_str!("glue.wat");
const GLUE_WORLD: &str = include_str!("glue.wit");
/// Raise it when a change to this file or to the linker changes the engine.
const RECIPE: &str = "2";
const C_STACK: u32 = 4 << 20;
/// The boot's name for its folder. It copies the library into the snapshot, so calls need no such folder.
const HOME: &str = "/python";
const LIBRARY_DIR: &str = "lib/python3.14";

fn wrapper() -> impl Iterator<Item = &'static File> {
    PYTHON_SHARED.iter().chain(WASI_PYTHON_FILES)
}

/// All that the engine is made from.
pub(crate) fn inputs() -> Vec<&'static [u8]> {
    let fixed = [RECIPE, env!("CPYTHON_PIN"), GLUE, GLUE_WORLD, WASI_PYTHON_BOOT];
    fixed.into_iter().chain(wrapper().flat_map(|file| [file.name, file.text])).map(str::as_bytes).collect()
}

/// Gives the compiled engine. It leaves files in `work_dir`.
pub(crate) fn assemble(work_dir: &Path, step: &dyn Fn(&str)) -> Result<Vec<u8>> {
    step("linking (1 of 3)");
    let library = work_dir.join(LIBRARY_DIR);
    fs::create_dir_all(&library)?;
    tar::Archive::new(zstd::Decoder::new(STANDARD_LIBRARY)?).unpack(&library)?;
    wrapper().try_for_each(|file| fs::write(library.join(file.name), file.text))?;
    let linked = link().map_err(|error| format_err!("{error:#}"))?;

    step("starting the interpreter (2 of 3)");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let snapshot = runtime.block_on(boot(&linked, work_dir))?;

    step("compiling (3 of 3)");
    engine::on_demand()?.precompile_component(&snapshot)
}

fn link() -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let mut resolve = wit_parser::Resolve::new();
    let package = resolve.push_str("glue.wit", GLUE_WORLD)?;
    let world = resolve.select_world(&[package], None)?;
    let mut glue = wat::parse_str(GLUE)?;
    wit_component::embed_component_metadata(&mut glue, &resolve, world, StringEncoding::UTF8)?;

    let unpacked = LIBRARIES.iter().map(|packed| zstd::decode_all(*packed));
    let libraries = std::iter::once(Ok(glue)).chain(unpacked).collect::<std::io::Result<Vec<_>>>()?;
    let module = super::link::link(&libraries, C_STACK)?;
    Ok(wit_component::ComponentEncoder::default().module(&module)?.encode()?)
}

async fn boot(linked: &[u8], home: &Path) -> Result<Vec<u8>> {
    let wizer = Wizer::new();
    let (context, instrumented) = wizer.instrument_component(linked)?;
    let engine = engine::for_booting()?;
    let mut linker = Linker::new(&engine);
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    super::add_to_linker(&mut linker)?;

    let mut wasi = WasiCtxBuilder::new();
    wasi.allow_blocking_current_thread(true).preopened_dir(home, HOME, FsPerms::ReadOnly)?;
    wasi.envs(&[("PYTHONHOME", HOME), ("PYTHONUTF8", "1"), ("PYTHONDONTWRITEBYTECODE", "1")]);
    let log = Arc::<BootLog>::default();
    let mut store = State::boot_store(&engine, &mut wasi, log.clone());
    let instance = linker.instantiate_async(&mut store, &Component::new(&engine, &instrumented)?).await?;
    store.data_mut().call.source = format!("{WASI_PYTHON_BOOT}\0").into();
    let booted = instance.get_typed_func::<(), (bool,)>(&mut store, "boot")?.call_async(&mut store, ()).await;
    ensure!(matches!(booted, Ok((true,))), "the interpreter did not start: {} {booted:?}", log.text());
    wizer.snapshot_component(&context, &mut Booted { store, instance }).await
}

/// Lets wizer read a booted instance, through the functions that it added.
struct Booted {
    store: Store<State>,
    instance: Instance,
}

impl Booted {
    async fn get<T: Lift + 'static>(&mut self, interface: &str, name: &str) -> T {
        let interface = self.instance.get_export_index(&mut self.store, None, interface);
        let index = self.instance.get_export_index(&mut self.store, interface.as_ref(), name);
        let getter = self.instance.get_typed_func::<(), (T,)>(&mut self.store, index.expect("wizer added it"));
        getter.expect("wizer knows its type").call_async(&mut self.store, ()).await.expect("it only reads").0
    }
}

impl ComponentInstanceState for Booted {
    async fn call_func_ret_list_u8(&mut self, interface: &str, name: &str, contents: impl FnOnce(&[u8]) + Send) {
        let memory: WasmList<u8> = self.get(interface, name).await;
        contents(memory.as_le_slice(&self.store));
    }

    async fn call_func_ret_s32(&mut self, interface: &str, name: &str) -> i32 {
        self.get(interface, name).await
    }

    async fn call_func_ret_s64(&mut self, interface: &str, name: &str) -> i64 {
        self.get(interface, name).await
    }

    async fn call_func_ret_f32(&mut self, interface: &str, name: &str) -> u32 {
        self.get::<f32>(interface, name).await.to_bits()
    }

    async fn call_func_ret_f64(&mut self, interface: &str, name: &str) -> u64 {
        self.get::<f64>(interface, name).await.to_bits()
    }
}
