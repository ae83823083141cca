//! The part of quickjs-wasi's interface that the host uses. Every pointer from the guest is checked.

use wasmtime::{Instance, Memory, Result, StoreContextMut, TypedFunc, WasmParams, WasmResults, bail, format_err};

use crate::state::State;

/// The global that holds the boot script's `dispatch`.
const DISPATCH: &str = "__handlerDispatch";

/// A handle to a JavaScript value. Whoever is given one frees it, except for a native's arguments.
#[derive(Clone, Copy)]
pub(super) struct Value(pub(super) u32);

/// `None` if JavaScript threw. The exception is then pending.
pub(super) type Completion = Option<Value>;

pub(super) struct Vm<'a> {
    store: StoreContextMut<'a, State>,
    instance: Instance,
    memory: Memory,
}

impl<'a> Vm<'a> {
    pub(super) fn new(mut store: StoreContextMut<'a, State>) -> Result<Self> {
        let instance = store.data().javascript.instance.ok_or_else(|| format_err!("QuickJS has not started"))?;
        let memory = store.data().javascript.memory.or_else(|| instance.get_memory(&mut store, "memory"));
        let memory = memory.ok_or_else(|| format_err!("QuickJS has no memory"))?;
        store.data_mut().javascript.memory = Some(memory);
        Ok(Self { store, instance, memory })
    }

    pub(super) fn state(&mut self) -> &mut State {
        self.store.data_mut()
    }

    pub(super) async fn call<P, R>(&mut self, name: &'static str, with: P) -> Result<R>
    where
        P: WasmParams + Sync + 'static,
        R: WasmResults + Sync + 'static,
    {
        self.function::<P, R>(name)?.call_async(&mut self.store, with).await
    }

    /// Finding an export and checking its type costs more than most of them take to run.
    fn function<P, R>(&mut self, name: &'static str) -> Result<TypedFunc<P, R>>
    where
        P: WasmParams + 'static,
        R: WasmResults + 'static,
    {
        let mut known = self.store.data().javascript.functions.iter().filter(|(known, _)| *known == name);
        if let Some(function) = known.find_map(|(_, function)| function.downcast_ref::<TypedFunc<P, R>>()) {
            return Ok(function.clone());
        }
        let function = self.instance.get_typed_func::<P, R>(&mut self.store, name)?;
        self.state().javascript.functions.push((name, Box::new(function.clone())));
        Ok(function)
    }

    /// Four words for a function to answer through.
    async fn out_words(&mut self) -> Result<u32> {
        if let Some(address) = self.state().javascript.out_words {
            return Ok(address);
        }
        let address = self.allocate(&[0; 16]).await?;
        Ok(*self.state().javascript.out_words.insert(address))
    }

    pub(super) fn read(&self, address: u32, len: u32) -> Result<&[u8]> {
        let bytes = self.memory.data(&self.store).get(address as usize..address as usize + len as usize);
        bytes.ok_or_else(|| format_err!("a pointer is out of bounds"))
    }

    pub(super) fn read_words(&self, address: u32, count: u32) -> Result<Vec<u32>> {
        Ok(self.read(address, count.saturating_mul(4))?.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    pub(super) fn read_c_string(&self, address: u32) -> Result<Vec<u8>> {
        let rest = self.memory.data(&self.store).get(address as usize..).unwrap_or_default();
        Ok(std::ffi::CStr::from_bytes_until_nul(rest)?.to_bytes().to_vec())
    }

    pub(super) fn write(&mut self, address: u32, bytes: &[u8]) -> Result<()> {
        Ok(self.memory.write(&mut self.store, address as usize, bytes)?)
    }

    /// Copies bytes into the guest's heap, with a NUL after them.
    pub(super) async fn allocate(&mut self, bytes: &[u8]) -> Result<u32> {
        let len = u32::try_from(bytes.len() + 1)?;
        let address: u32 = self.call("wasm_malloc", len).await?;
        if address == 0 {
            return Err(crate::Ending::MemoryLimit.into());
        }
        self.write(address, bytes)?;
        self.write(address.saturating_add(len - 1), &[0])?;
        Ok(address)
    }

    async fn deallocate(&mut self, address: u32) -> Result<()> {
        self.call("wasm_free", address).await
    }

    pub(super) async fn free(&mut self, value: Value) -> Result<()> {
        self.call("qjs_free_value", value.0).await
    }

    async fn complete(&mut self, handle: u32) -> Result<Completion> {
        if self.call::<_, u32>("qjs_is_exception", handle).await? == 0 {
            return Ok(Some(Value(handle)));
        }
        self.free(Value(handle)).await.map(|()| None)
    }

    /// For the boot script's own code, which is not meant to throw.
    pub(super) async fn expect(&mut self, completion: Completion) -> Result<Value> {
        if let Some(value) = completion {
            return Ok(value);
        }
        let exception = Value(self.call("qjs_get_exception", ()).await?);
        let stack = self.property(exception, "stack").await?;
        let (message, stack) = (self.string(exception).await?, self.string(stack).await?);
        bail!("the JavaScript wrapper failed: {message}\n{stack}")
    }

    async fn construct(&mut self, constructor: &'static str, bytes: &[u8]) -> Result<Completion> {
        let address = self.allocate(bytes).await?;
        let handle = self.call(constructor, (address, bytes.len() as u32)).await?;
        self.deallocate(address).await?;
        self.complete(handle).await
    }

    pub(super) async fn new_string(&mut self, text: &[u8]) -> Result<Completion> {
        self.construct("qjs_new_string", text).await
    }

    pub(super) async fn new_bytes(&mut self, bytes: &[u8]) -> Result<Completion> {
        self.construct("qjs_new_uint8_array", bytes).await
    }

    pub(super) async fn undefined(&mut self) -> Result<Value> {
        self.call("qjs_get_undefined", ()).await.map(Value)
    }

    pub(super) async fn number(&mut self, value: Value) -> Result<f64> {
        self.call("qjs_get_float64", value.0).await
    }

    /// The value's text as UTF-8, in which half of a surrogate pair is encoded as if it were a character.
    pub(super) async fn text(&mut self, value: Value) -> Result<Vec<u8>> {
        let len = self.out_words().await?;
        let address: u32 = self.call("qjs_get_string_len", (value.0, len)).await?;
        if address == 0 {
            bail!("a value has no text");
        }
        let text = self.read(address, self.read_words(len, 1)?[0])?.to_vec();
        self.call("qjs_free_cstring", address).await.map(|()| text)
    }

    pub(super) async fn string(&mut self, value: Value) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.text(value).await?).into_owned())
    }

    /// The contents of a typed array.
    pub(super) async fn bytes(&mut self, value: Value) -> Result<Vec<u8>> {
        let out = self.out_words().await?;
        let buffer = self.call("qjs_get_typed_array_buffer", (value.0, out, out + 4, out + 8)).await?;
        let buffer = self.complete(buffer).await?;
        let buffer = self.expect(buffer).await?;
        let start: u32 = self.call("qjs_get_array_buffer", (buffer.0, out + 12)).await?;
        let view = self.read_words(out, 2)?;
        let bytes = self.read(start.saturating_add(view[0]), view[1])?.to_vec();
        self.free(buffer).await.map(|()| bytes)
    }

    async fn property(&mut self, object: Value, name: &str) -> Result<Value> {
        let name = self.allocate(name.as_bytes()).await?;
        let value = self.call("qjs_get_prop_string", (object.0, name)).await?;
        self.deallocate(name).await.map(|()| Value(value))
    }

    pub(super) async fn evaluate(&mut self, source: &[u8], filename: &[u8], flags: u32) -> Result<Completion> {
        let (code, name) = (self.allocate(source).await?, self.allocate(filename).await?);
        let handle = self.call("qjs_eval", (code, source.len() as u32, name, flags)).await?;
        self.deallocate(code).await?;
        self.deallocate(name).await?;
        self.complete(handle).await
    }

    /// Calls the boot script, and frees `values`.
    pub(super) async fn dispatch(&mut self, operation: &str, values: &[Value]) -> Result<Completion> {
        let dispatch = match self.state().javascript.dispatch {
            Some(dispatch) => dispatch,
            None => {
                let global = Value(self.call("qjs_get_global", ()).await?);
                let dispatch = self.property(global, DISPATCH).await?;
                *self.state().javascript.dispatch.insert(dispatch)
            }
        };
        let Some(operation) = self.new_string(operation.as_bytes()).await? else { return Ok(None) };
        let arguments = [&[operation], values].concat();
        let list: Vec<u8> = arguments.iter().flat_map(|value| value.0.to_le_bytes()).collect();
        let list = self.allocate(&list).await?;
        let handle = self.call("qjs_call", (dispatch.0, dispatch.0, arguments.len() as u32, list)).await?;
        self.deallocate(list).await?;
        for argument in arguments {
            self.free(argument).await?;
        }
        self.complete(handle).await
    }

    /// As [`Self::dispatch`], when there is no answer.
    pub(super) async fn notify(&mut self, operation: &str, values: &[Value]) -> Result<()> {
        let answer = self.dispatch(operation, values).await?;
        let answer = self.expect(answer).await?;
        self.free(answer).await
    }

    pub(super) async fn run_promise_jobs(&mut self) -> Result<()> {
        let run_one = self.function::<(), i32>("qjs_execute_pending_job")?;
        loop {
            match run_one.call_async(&mut self.store, ()).await? {
                0 => return Ok(()),
                1.. => {}
                ..0 => {
                    let exception = Value(self.call("qjs_get_exception", ()).await?);
                    self.notify("uncaught", &[exception]).await?;
                }
            }
        }
    }
}
