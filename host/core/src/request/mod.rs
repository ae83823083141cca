//! One call, as its caller describes it.

mod body;
mod folder;
pub(crate) mod functions;
mod labels;
pub(crate) mod modules;
mod trace;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

pub use self::body::RequestBody;
use self::functions::Functions;
use self::modules::Modules;
pub use self::trace::TraceContext;
use crate::error::size;
use crate::json::decode_text;
use crate::language::manifest::{self, Manifest, Options};
use crate::output::files::InputFile;
use crate::policy::ceiling::PackageAccess;
use crate::{Ceiling, Error, Grants, Json, Language, Policy, Remedy, Runtime, Style};

/// Far past any sensible source limit; it only keeps `/dev/zero` from filling memory.
const MAX_FILE: u64 = 1 << 30;

type BeforeStart = Box<dyn Fn() -> BoxFuture<'static, Result<(), Error>> + Send + Sync>;
type Reserve = Box<dyn Fn(u64) -> BoxFuture<'static, Result<(), Error>> + Send + Sync>;

/// A handler and what to call it with. Cloning is cheap: the source and the input are shared.
#[derive(Clone)]
#[must_use]
pub struct Request {
    pub(crate) language: Language,
    pub(crate) source: Bytes,
    pub(crate) path: Option<PathBuf>,
    /// The folder that the handler is, which it may read.
    pub(crate) folder: Option<PathBuf>,
    pub(crate) modules: Modules,
    /// The manifest and lock file, from its folder or its modules, and what they say once they have been read.
    pub(crate) manifest_files: manifest::Files,
    pub(crate) manifest: Option<Arc<Manifest>>,
    pub(crate) name: Option<String>,
    pub(crate) input: Option<Json>,
    pub(crate) id: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) trace: Option<TraceContext>,
    pub(crate) policy: Option<Arc<Policy>>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) excludes_queue_time: bool,
    pub(crate) reserve: Option<Arc<AssertUnwindSafe<Reserve>>>,
    pub(crate) before_start: Option<Arc<AssertUnwindSafe<BeforeStart>>>,
    pub(crate) script: bool,
    /// The modules that a script finds imported.
    pub(crate) imported: Vec<String>,
    pub(crate) style: Option<Style>,
    pub(crate) entry: Option<String>,
    pub(crate) typed: Option<bool>,
    pub(crate) build: Option<bool>,
    /// Whether the handler is only loaded and described.
    pub(crate) describe: bool,
    pub(crate) client_context: Option<Json>,
    pub(crate) require_object: bool,
    pub(crate) nan_null: bool,
    pub(crate) files: Vec<InputFile>,
    pub(crate) output_dir: Option<PathBuf>,
    pub(crate) return_files: bool,
    pub(crate) reuse: Option<String>,
    pub(crate) functions: Vec<String>,
    pub(crate) own_functions: Functions,
    pub(crate) whole_logs: bool,
    pub(crate) packages: Vec<String>,
    pub(crate) package_access: PackageAccess,
    /// What its caller may ask for. None for the operator.
    pub(crate) ceiling: Option<Arc<Ceiling>>,
    /// The roots that its caller's grants were checked against.
    pub(crate) grantable: Option<Arc<Grants>>,
}

impl Request {
    /// A call of this source with `{}`, under the host's policy.
    pub fn new(language: Language, source: impl Into<Vec<u8>>) -> Self {
        Self {
            language,
            source: Bytes::from(source.into()),
            path: None,
            folder: None,
            modules: Modules::default(),
            manifest_files: manifest::Files::default(),
            manifest: None,
            name: None,
            input: None,
            id: None,
            labels: BTreeMap::new(),
            trace: None,
            policy: None,
            deadline: None,
            excludes_queue_time: false,
            reserve: None,
            before_start: None,
            script: false,
            imported: Vec::new(),
            style: None,
            entry: None,
            typed: None,
            build: None,
            describe: false,
            client_context: None,
            require_object: false,
            nan_null: false,
            files: Vec::new(),
            output_dir: None,
            return_files: false,
            reuse: None,
            functions: Vec::new(),
            own_functions: Functions::default(),
            whole_logs: false,
            packages: Vec::new(),
            package_access: PackageAccess::Install,
            ceiling: None,
            grantable: None,
        }
    }

    /// Reads a handler's file. The language comes from its extension unless one is given.
    pub fn from_file(path: impl AsRef<Path>, language: Option<Language>) -> Result<Self, Error> {
        let path = path.as_ref();
        let unreadable = |why: std::io::Error| {
            Error::invalid_request(format!("cannot read {}: {why}", path.display())).caused_by(&why)
        };
        let file = std::fs::File::open(path).map_err(unreadable)?;
        let language = language.or_else(|| Language::from_path(path)).ok_or_else(|| {
            Error::invalid_request(format!("cannot tell the language of {} from its name", path.display()))
                .with_remedies([Remedy::advice("end the name in .py, .js, .ts, .sh or .wasm"), Remedy::NameLanguage])
        })?;
        let mut source = Vec::new();
        file.take(MAX_FILE).read_to_end(&mut source).map_err(unreadable)?;
        let mut path = std::path::absolute(path).map_err(unreadable)?;
        // A sandbox may lack the folder that a `..` leads out of, and `__file__` would then lead nowhere.
        if let Some((folder, name)) =
            path.parent().zip(path.file_name()).filter(|_| path.iter().any(|part| part == ".."))
        {
            path = folder.canonicalize().map_err(unreadable)?.join(name);
        }
        Ok(Self::new(language, source).path(path))
    }

    /// Says which file the source came from. Tracebacks show it, and modules beside it import once their folder
    /// is granted.
    pub fn path(mut self, path: impl Into<PathBuf>) -> Self {
        self.path = Some(path.into());
        self
    }

    /// Names the handler, for its context and the list of running calls. The default is the file's stem.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Sets the input.
    pub fn input(mut self, input: impl Into<Json>) -> Self {
        self.input = Some(input.into());
        self
    }

    /// Sets the call's id: up to 128 visible ASCII characters, and not that of a call in flight.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.id = Some(id.into());
        self
    }

    /// Adds a tag of the caller's own, for the handler's context and for a server's logs, traces and history. A call may
    /// have 32, each with a key of up to 64 bytes and a value of up to 256.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Makes the call part of a distributed trace. The handler gets it in its context, and as `TRACEPARENT`.
    pub fn trace(mut self, context: TraceContext) -> Self {
        self.trace = Some(context);
        self
    }

    /// Runs under this policy in place of the host's. For an untrusted caller's wishes, see [`crate::Ceiling`].
    pub fn policy(mut self, policy: impl Into<Arc<Policy>>) -> Self {
        (self.policy, self.ceiling) = (Some(policy.into()), None);
        self
    }

    /// Sets the caller's own deadline, which wins if it is earlier than the policy's time limit.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Sets whether the wait for a slot is left out of the time limit, as suits a call that nobody waits for. The
    /// default is false. A [`deadline`](Self::deadline) still ends that wait.
    pub fn exclude_queue_time(mut self, exclude: bool) -> Self {
        self.excludes_queue_time = exclude;
        self
    }

    /// Has the host ask before it holds the call's output, so that you can bound the memory of outcomes that you have
    /// not passed on yet.
    ///
    /// `reserve` gets a size in bytes before a large result or returned files are read, and last the size of the whole
    /// outcome as JSON. The sizes do not add up: make room for the largest. The call keeps its slot while the future
    /// waits, until its deadline at most. If the future fails, the output is dropped and the call ends with that error.
    pub fn reserve_output<F>(mut self, reserve: impl Fn(u64) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let reserve: Reserve = Box::new(move |bytes| reserve(bytes).boxed());
        self.reserve = Some(Arc::new(AssertUnwindSafe(reserve)));
        self
    }

    /// Has the host await this once the call has its slot, before any of its code can run. If it fails, the call ends
    /// with that error and never starts.
    pub fn before_start<F>(mut self, step: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let step: BeforeStart = Box::new(move || step().boxed());
        self.before_start = Some(Arc::new(AssertUnwindSafe(step)));
        self
    }

    /// Adds a package to those that the source declares: a registry's name and versions, such as `pandas>=2` or
    /// `lodash@4`. The first call that needs a set of packages installs it.
    pub fn package(mut self, package: impl Into<String>) -> Self {
        self.packages.push(package.into());
        self
    }

    /// Runs the source as a whole program. There is no result: exit code 0 is success.
    pub fn script(mut self, script: bool) -> Self {
        self.script = script;
        self
    }

    /// Has a script start with this module imported under its own name, as some sandboxes do.
    pub fn already_imported(mut self, module: impl Into<String>) -> Self {
        self.imported.push(module.into());
        self
    }

    /// Sets the calling convention, in place of the one that the source or the policy names.
    pub fn style(mut self, style: Style) -> Self {
        self.style = Some(style);
        self
    }

    /// Names the function to call, in place of the one that the source, the policy or the style names.
    pub fn entry(mut self, function: impl Into<String>) -> Self {
        self.entry = Some(function.into());
        self
    }

    /// Sets whether the input is checked against the handler's schema and built into its annotated type. An input
    /// that does not fit is `invalid_request`.
    pub fn typed(mut self, typed: bool) -> Self {
        self.typed = Some(typed);
        self
    }

    /// Sets whether its packages may run their build and install scripts, in a sandbox. The default is the policy's.
    pub fn build(mut self, build: bool) -> Self {
        self.build = Some(build);
        self
    }

    /// Adds a file that lies beside the handler, such as a module or a manifest. The path is relative, and may have
    /// folders.
    pub fn module(mut self, path: impl Into<String>, text: impl Into<String>) -> Self {
        self.modules.insert(&path.into(), text.into());
        self
    }

    /// Sets the object that the handler's context has as AWS Lambda's client context.
    pub fn client_context(mut self, object: Json) -> Self {
        self.client_context = Some(object);
        self
    }

    /// Makes any result but an object `invalid_output`.
    pub fn require_object(mut self, require: bool) -> Self {
        self.require_object = require;
        self
    }

    /// Turns NaN and infinity in the result into `null`, in place of `invalid_output`.
    pub fn nan_as_null(mut self, null: bool) -> Self {
        self.nan_null = null;
        self
    }

    /// Copies a file into the scratch folder under its own name.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.files.push(InputFile::Path(path.into()));
        self
    }

    /// Writes a file into the scratch folder. The name is relative, and may have folders.
    pub fn file_contents(mut self, name: impl Into<String>, contents: impl Into<Vec<u8>>) -> Self {
        self.files.push(InputFile::Contents { name: name.into(), data: Bytes::from(contents.into()) });
        self
    }

    /// Copies the regular files that the call makes in its scratch folder into this folder.
    pub fn output_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.output_dir = Some(folder.into());
        self
    }

    /// Puts the contents of those files in the outcome, up to the result's size limit in all.
    pub fn return_files(mut self, wanted: bool) -> Self {
        self.return_files = wanted;
        self
    }

    /// Lets calls with the same key, source and policy share a process, and whatever state it keeps. The process
    /// is replaced after any failure.
    pub fn reuse(mut self, key: impl Into<String>) -> Self {
        self.reuse = Some(key.into());
        self
    }

    /// Lets the handler call the host function of this name.
    pub fn allow_function(mut self, name: impl Into<String>) -> Self {
        self.functions.push(name.into());
        self
    }

    /// Offers a host function to this call alone, as [`crate::HostBuilder::function`] does to every call that allows it.
    pub fn function<I, O, E, F>(
        mut self,
        name: impl Into<String>,
        function: impl Fn(I) -> F + Send + Sync + 'static,
    ) -> Self
    where
        I: serde::de::DeserializeOwned,
        O: serde::Serialize,
        E: std::fmt::Display,
        F: Future<Output = Result<O, E>> + Send + 'static,
    {
        let name = name.into();
        self.own_functions.register(name.clone(), function);
        self.allow_function(name)
    }

    /// Streams the logs of [`crate::Host::start`] past their limit. A slow reader then slows the call.
    pub fn stream_whole_logs(mut self, whole: bool) -> Self {
        self.whole_logs = whole;
        self
    }

    /// The language of the source.
    pub fn language(&self) -> Language {
        self.language
    }

    /// The tags that [`label`](Self::label) has added.
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.labels
    }

    /// The trace that the call is part of.
    pub fn trace_context(&self) -> Option<&TraceContext> {
        self.trace.as_ref()
    }

    pub(crate) fn runtime(&self, policy: &Policy) -> Runtime {
        if self.language == Language::Wasm { Runtime::Wasi } else { policy.runtime }
    }

    pub(crate) fn display_name(&self) -> Option<&str> {
        let folder = self.folder.as_deref().and_then(Path::file_name);
        self.name.as_deref().or_else(|| folder.or_else(|| self.path.as_deref()?.file_stem())?.to_str())
    }

    /// The name of the handler's own file, without its folder.
    pub(crate) fn file_name(&self) -> &str {
        let own = self.path.as_deref().and_then(|path| path.file_name()?.to_str());
        own.unwrap_or(self.language.description().default_filename)
    }

    /// Whether it comes with files of its own.
    pub(crate) fn is_project(&self) -> bool {
        self.folder.is_some() || !self.modules.is_empty()
    }

    pub(crate) fn input_text(&self) -> &str {
        self.input.as_ref().map_or("{}", Json::as_str)
    }

    /// Checks the request against the limits, and leaves text source as UTF-8 without a byte-order mark.
    pub(crate) fn validate(&mut self, policy: &Policy) -> Result<(), Error> {
        let limits = &policy.limits;
        policy.validate()?;
        if self.language.is_command() && policy.runtime == Runtime::Wasi {
            let message = format!("{} runs only in the process runtime", self.language.description().noun);
            return Err(Error::invalid_request(message).with_remedies([Remedy::UseProcess]));
        }
        if self
            .id
            .as_ref()
            .is_some_and(|id| id.is_empty() || id.len() > 128 || !id.bytes().all(|b| b.is_ascii_graphic()))
        {
            return Err(Error::invalid_request("an id is from 1 to 128 visible ASCII characters"));
        }
        if self.language == Language::Wasm {
            within("plugin", self.source.len(), limits.max_plugin, "max_plugin")?;
        } else {
            within("source", self.source.len(), limits.max_source, "max_source")?;
            let is_marked_or_wide = matches!(&self.source[..], [0xEF, 0xBB, 0xBF, ..] | [0, _, ..] | [_, 0, ..]);
            if is_marked_or_wide || std::str::from_utf8(&self.source).is_err() {
                let text = decode_text(self.source.to_vec());
                self.source = text.map_err(|why| Error::invalid_request(format!("the source is {why}")))?.into();
            }
        }
        if self.source.trim_ascii().is_empty() {
            return Err(Error::invalid_request("the source is empty"));
        }
        // A shell would take the CR for a part of each line's last word.
        if self.language.is_command() && self.source.contains(&b'\r') {
            self.source = String::from_utf8_lossy(&self.source).replace("\r\n", "\n").replace('\r', "\n").into();
        }
        labels::check(&self.labels)?;
        self.check_modules(limits)?;
        within("input", self.input_text().len(), limits.max_input, "max_input")?;
        let depth = self.input.as_ref().map_or(0, Json::depth);
        if depth > limits.max_depth as usize {
            let limit = limits.max_depth;
            return Err(Error::invalid_request(format!("the input is nested {depth} deep, past the limit of {limit}")));
        }
        Ok(())
    }

    /// Settles how it is called, from its own options, those that the handler `declared` and the policy's.
    pub(crate) fn choose_options(&mut self, declared: Options<Style>, policy: &Policy) -> Result<(), Error> {
        self.build.get_or_insert(policy.build);
        if self.script || self.language.interpreter().is_none() {
            let style = self.style.take().filter(|style| *style != Style::Handler);
            let refused = (style.map(|style| format!("the {style} style")))
                .or(self.entry.take().map(|_| "an entry".into()))
                .or(self.typed.take().filter(|typed| *typed).map(|_| "a typed input".into()));
            let why = |what| format!("{what} is only for Python and JavaScript handlers");
            return refused.map_or(Ok(()), |what| Err(Error::invalid_request(why(what))));
        }
        self.style = self.style.or(declared.style).or(policy.style);
        self.typed = self.typed.or(declared.typed).or(Some(policy.typed));
        self.entry = self.entry.take().or(declared.entry).or_else(|| policy.entry.clone());
        if let Some(entry) = self.entry.as_ref().filter(|entry| !is_identifier(entry)) {
            let shown = &entry[..entry.floor_char_boundary(100)];
            return Err(Error::invalid_request(format!("the entry {shown:?} is not the name of a function"))
                .with_hint("name a function of the handler's own file, without its module"));
        }
        if self.style == Some(Style::Named) && !self.input_text().starts_with('{') {
            return Err(Error::invalid_request("the named style needs an input that is a JSON object"));
        }
        if self.client_context.as_ref().is_some_and(|json| !json.as_str().starts_with('{')) {
            return Err(Error::invalid_request("the client context is not a JSON object"));
        }
        Ok(())
    }

    /// Whether its source, or a library on its behalf, may open the source's own file.
    pub(crate) fn may_open_itself(&self) -> bool {
        let words = self.language.interpreter().map_or(&[][..], |interpreter| interpreter.own_file_words);
        self.language.is_command()
            || words.iter().any(|word| memchr::memmem::find(&self.source, word.as_bytes()).is_some())
    }
}

/// The JavaScript wrapper puts the name into code.
fn is_identifier(name: &str) -> bool {
    let is_letter = |letter: char| letter.is_alphabetic() || "_$".contains(letter);
    name.len() <= 200 && name.starts_with(is_letter) && name.chars().all(|it| is_letter(it) || it.is_ascii_digit())
}

fn within(what: &str, length: usize, limit: u64, setting: &'static str) -> Result<(), Error> {
    if length as u64 <= limit {
        return Ok(());
    }
    Err(Error::invalid_request(format!("the {what} is {length} bytes, past the limit of {}", size(limit)))
        .with_type("TooLarge")
        .with_remedies([Remedy::Raise(setting)]))
}

impl fmt::Debug for Request {
    /// Leaves out the source, the input and the policy's variables, so that a request can be logged.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut request = f.debug_struct("Request");
        request.field("id", &self.id).field("language", &self.language).field("name", &self.display_name());
        request.finish_non_exhaustive()
    }
}
