//! What the host keeps for one instance, and the limits on it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;
use wasmtime::{Engine, ResourceLimiter, Result, Store, bail};
use wasmtime_wasi::p1::WasiP1Ctx;
use wasmtime_wasi::{WasiCtxBuilder, WasiCtxView, WasiView};

use crate::mount::OpenMount;
use crate::{Embedder, Ending, GuestCall, Mount, Stream, javascript, schedule, stdio};

/// Each open file, stream and timer takes one, and they must not use up the host's descriptors.
const MAX_RESOURCES: usize = 512;

/// What outlives the instance, however it ends.
#[derive(Default)]
pub(crate) struct Remains {
    pub(crate) memory: AtomicU64,
    /// What the host's own work has taken on the guest's threads.
    pub(crate) host_cpu: crate::cpu::Clock,
    pub(crate) command_output: Mutex<Option<Vec<u8>>>,
}

pub(crate) struct State {
    pub(crate) call: GuestCall,
    pub(crate) wasi: WasiP1Ctx,
    pub(crate) javascript: javascript::Session,
    remains: Arc<Remains>,
}

impl State {
    pub(crate) fn store(
        engine: &Engine,
        call: GuestCall,
        wasi: &mut WasiCtxBuilder,
        remains: Arc<Remains>,
    ) -> Store<Self> {
        let mut wasi = wasi.build_p1();
        wasi.ctx().table.set_max_capacity(MAX_RESOURCES);
        let memory_bytes = usize::try_from(call.memory_bytes).unwrap_or(usize::MAX);
        let mut store = Store::new(engine, Self { call, wasi, javascript: javascript::Session::default(), remains });
        store.limiter(|state| state);
        store.set_hostcall_fuel(memory_bytes);
        store.set_max_component_handles(1 << 16);
        store.set_epoch_deadline(schedule::TICKS_ON_THE_CALLERS_THREAD);
        store.epoch_deadline_async_yield_and_update(1);
        store
    }

    /// A store for booting an interpreter, before any call exists. Its logs go to `log`.
    pub(crate) fn boot_store(engine: &Engine, wasi: &mut WasiCtxBuilder, log: Arc<BootLog>) -> Store<Self> {
        let call = GuestCall {
            id: String::new(),
            source: Bytes::new(),
            settings: String::new(),
            input: Bytes::new(),
            env: Vec::new(),
            nan_null: false,
            working_dir: None,
            deadline: Instant::now(),
            cpu_time: None,
            memory_bytes: 1 << 30,
            max_output: 0,
            embedder: log,
        };
        stdio::connect_logs(wasi, &call);
        Self::store(engine, call, wasi.allow_blocking_current_thread(true), Arc::default())
    }

    /// Takes a frame from an interpreter's wrapper and gives the answer. A frame that ends the call is an error.
    pub(crate) async fn exchange(&mut self, tag: &str, payload: Vec<u8>) -> Result<Bytes> {
        match tag {
            "source" => Ok(std::mem::take(&mut self.call.source)),
            "input" => Ok(std::mem::take(&mut self.call.input)),
            "run" => Ok(std::mem::take(&mut self.call.settings).into()),
            "cwd" => Ok(self.call.working_dir.clone().unwrap_or_default().into()),
            "stdout" => Ok(self.log(Stream::Stdout, &payload).await),
            "stderr" => Ok(self.log(Stream::Stderr, &payload).await),
            "warnings" => {
                self.call.embedder.warn(&payload);
                Ok(Bytes::new())
            }
            "call" => Ok(self.answer(&payload).await?.into()),
            "result" => Err(self.result(payload).into()),
            "error" => Err(Ending::Error(payload).into()),
            "exit" => Err(Ending::Exited(str::from_utf8(&payload)?.parse::<u8>()?.into()).into()),
            _ => bail!("the wrapper sent an unknown frame"),
        }
    }

    async fn log(&mut self, stream: Stream, bytes: &[u8]) -> Bytes {
        for chunk in bytes.chunks(stdio::CHUNK) {
            self.call.embedder.log_room().await;
            self.call.embedder.log(stream, chunk);
        }
        Bytes::new()
    }

    pub(crate) async fn answer(&mut self, frame: &[u8]) -> Result<String, Ending> {
        self.check_length("the argument of a host function", frame)?;
        let answer = self.call.embedder.answer(frame);
        Ok(if self.call.cpu_time.is_some() { self.remains.host_cpu.time(answer).await } else { answer.await })
    }

    pub(crate) fn result(&self, json: Vec<u8>) -> Ending {
        self.check_length("the result", &json).map_or_else(|ending| ending, |()| Ending::Result(json))
    }

    fn check_length(&self, what: &'static str, payload: &[u8]) -> Result<(), Ending> {
        let length = payload.len() as u64;
        if length > self.call.max_output { Err(Ending::OutputLimit { what, length }) } else { Ok(()) }
    }

    /// Ends the call, and not just the allocation: a process past its limit is not given a second chance either.
    fn grow(&mut self, bytes: usize) -> Result<bool> {
        let total = self.remains.memory.load(Ordering::Relaxed).saturating_add(bytes as u64);
        if total > self.call.memory_bytes {
            return Err(Ending::MemoryLimit.into());
        }
        self.remains.memory.store(total, Ordering::Relaxed);
        Ok(true)
    }
}

/// Opens the guest's files. From here on it runs on its own thread, where file operations may block.
pub(crate) async fn open_mounts(embedder: Arc<dyn Embedder>) -> Result<Vec<OpenMount>, Ending> {
    schedule::leave_callers_thread().await;
    let opened = embedder.mounts().and_then(|mounts| mounts.into_iter().map(Mount::open).collect());
    opened.map_err(|error| Ending::Unavailable(error.to_string()))
}

impl WasiView for State {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        self.wasi.ctx()
    }
}

impl ResourceLimiter for State {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        // The whole address space is as much a memory limit as ours is, but a module's own maximum is its business.
        match maximum {
            Some(maximum) if desired > maximum && maximum < u32::MAX as usize => Ok(false),
            _ if desired > u32::MAX as usize => Err(Ending::MemoryLimit.into()),
            _ => self.grow(desired - current),
        }
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        let bytes = (desired - current).saturating_mul(size_of::<usize>());
        // In the pool the maximum may be the pool's own, which must not hide the limit.
        if maximum.is_some_and(|maximum| desired > maximum) && bytes as u64 <= self.call.memory_bytes {
            return Ok(false);
        }
        self.grow(bytes)
    }

    fn instances(&self) -> usize {
        1024
    }

    /// Each reserves gigabytes of the address space that all guests share.
    fn memories(&self) -> usize {
        8
    }
}

/// Keeps what an interpreter prints while it boots, to explain a failure.
#[derive(Default)]
pub(crate) struct BootLog(Mutex<Vec<u8>>);

impl BootLog {
    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&crate::lock(&self.0)).into_owned()
    }
}

#[async_trait::async_trait]
impl Embedder for BootLog {
    fn log(&self, _: Stream, bytes: &[u8]) {
        crate::lock(&self.0).extend_from_slice(bytes);
    }

    fn warn(&self, _: &[u8]) {}

    async fn log_room(&self) {}

    async fn answer(&self, _: &[u8]) -> String {
        r#"{"error": "no call is running"}"#.into()
    }

    fn mounts(&self) -> std::io::Result<Vec<Mount>> {
        Ok(Vec::new())
    }
}
