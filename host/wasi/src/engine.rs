//! wasmtime's settings, and the two engines that every runtime in this process shares.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, OnceLock};

use tokio::sync::{Semaphore, SemaphorePermit};
use wasmtime::{Config, Enabled, Engine, OptLevel, PoolingAllocationConfig, Result, WasmBacktraceDetails};

/// Enough for both interpreters to report deep recursion as an exception, before wasmtime traps on it.
const GUEST_STACK: usize = 8 << 20;
/// Host functions run on the guest's stack, and get as much of it as a thread has.
const HOST_STACK: usize = 2 << 20;
const POOL_SLOTS: u32 = 64;
/// How deep host and guest may call each other. Every level takes a stack.
pub(crate) const MAX_NESTING: u32 = 4;

static ON_DEMAND: OnceLock<Engine> = OnceLock::new();
static POOLED: OnceLock<Option<Engine>> = OnceLock::new();
static FREE_SLOTS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(POOL_SLOTS as usize));

/// The settings that compiled code depends on.
pub(crate) fn config() -> Result<Config> {
    let mut config = Config::new();
    config
        .epoch_interruption(true)
        .max_wasm_stack(GUEST_STACK)
        .async_stack_size(GUEST_STACK + HOST_STACK)
        .wasm_gc(false)
        .wasm_memory64(false)
        .wasm_backtrace_details(WasmBacktraceDetails::Disable)
        // A snapshot is mapped whole, however sparse it is.
        .memory_guaranteed_dense_image_size(128 << 20)
        // These only serve native debuggers, and slow every start.
        .native_unwind_info(false)
        .generate_address_map(false)
        .debug_symbols(false);
    // Naming the target turns off tuning for this very CPU, so that a cache made on one machine serves another.
    config.target(env!("HOST_TRIPLE"))?;
    #[cfg(target_arch = "x86_64")]
    enable_common_extensions(&mut config);
    Ok(config)
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn enable_common_extensions(config: &mut Config) {
    macro_rules! detected {
        ($($feature:tt)*) => { $(std::arch::is_x86_feature_detected!($feature))&&* };
    }
    if detected!("sse3" "ssse3" "sse4.1" "sse4.2" "popcnt" "cmpxchg16b" "avx" "avx2" "fma" "bmi1" "bmi2" "lzcnt") {
        // SAFETY: this CPU has every extension of that level, and wasmtime checks again when it loads code.
        unsafe { config.cranelift_flag_enable("x86-64-v3") };
    }
}

/// For an interpreter's boot, which runs once: compiling it well would take longer than it saves.
pub(crate) fn for_booting() -> Result<Engine> {
    Engine::new(config()?.cranelift_opt_level(OptLevel::None).epoch_interruption(false))
}

/// Maps memory for each instance anew. It costs nothing to set up and can run any guest.
pub(crate) fn on_demand() -> Result<&'static Engine> {
    if let Some(engine) = ON_DEMAND.get() {
        return Ok(engine);
    }
    let engine = Engine::new(&config()?)?;
    Ok(ON_DEMAND.get_or_init(|| engine))
}

/// Resets and reuses memory, which is several times faster. `None` where its address space cannot be reserved.
pub(crate) fn pooled() -> Option<&'static Engine> {
    POOLED.get_or_init(|| Engine::new(config().ok()?.allocation_strategy(pool())).ok()).as_ref()
}

fn pool() -> PoolingAllocationConfig {
    const TABLES: u32 = 4;
    const CORE_INSTANCES: u32 = 256;
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(POOL_SLOTS)
        .max_core_instances_per_component(CORE_INSTANCES)
        .total_core_instances(POOL_SLOTS * CORE_INSTANCES)
        .max_memories_per_component(1)
        // A guest that throws exceptions takes a second memory for them.
        .total_memories(POOL_SLOTS * 2)
        .total_gc_heaps(POOL_SLOTS)
        .max_tables_per_module(TABLES)
        .max_tables_per_component(TABLES)
        .total_tables(POOL_SLOTS * TABLES)
        .table_elements(1 << 16)
        .total_stacks(POOL_SLOTS * (MAX_NESTING + 1))
        .table_keep_resident(64 << 10)
        .max_unused_warm_slots(16);
    // Keeping pages only pays where the kernel can say which of them the guest changed.
    if PoolingAllocationConfig::is_pagemap_scan_available() {
        pool.pagemap_scan(Enabled::Yes).linear_memory_keep_resident(4 << 20);
    }
    pool
}

/// A place in the pool, if one is free. A process's first call takes none: it may be the only call.
pub(crate) fn pool_slot() -> Option<SemaphorePermit<'static>> {
    static CALLED_BEFORE: AtomicBool = AtomicBool::new(false);
    if !CALLED_BEFORE.load(Ordering::Relaxed) {
        CALLED_BEFORE.store(true, Ordering::Relaxed);
        return None;
    }
    FREE_SLOTS.try_acquire().ok()
}

/// Makes every running guest yield soon.
pub(crate) fn tick() {
    ON_DEMAND.get().into_iter().chain(POOLED.get().into_iter().flatten()).for_each(Engine::increment_epoch);
}

/// Differs between engines that cannot load each other's code.
pub(crate) fn compatibility() -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    on_demand()?.precompile_compatibility_hash().hash(&mut hasher);
    Ok(hasher.finish())
}
