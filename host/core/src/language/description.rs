//! All that differs from one language to the next. A new language is one such description, and its wrapper.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use handler_wrappers::File;

use super::manifest::ManifestRules;
use super::{Language, Requirement};

pub(crate) struct Description {
    pub(crate) name: &'static str,
    pub(crate) aliases: &'static [&'static str],
    /// What a message calls a source in it.
    pub(crate) noun: &'static str,
    /// The usual one first.
    pub(crate) extensions: &'static [&'static str],
    /// The programs that a script's `#!` line may name for it, besides its name and aliases.
    pub(crate) other_programs: &'static [&'static str],
    /// What tracebacks call a source that has no file.
    pub(crate) default_filename: &'static str,
    /// The language that it is turned into, whose interpreter and packages it then has.
    pub(crate) transpiles_to: Option<Language>,
    /// The program that runs a handler as a whole command, with JSON on stdin and stdout and no wrapper.
    pub(crate) command: Option<&'static str>,
    pub(crate) interpreter: Option<Interpreted>,
}

/// A language whose handlers run in an interpreter, beside a wrapper.
pub(crate) struct Interpreted {
    pub(crate) comment_sign: &'static str,
    /// A handler that gives its input back.
    pub(crate) echo: &'static str,
    /// The wrapper as one file that needs no host.
    pub(crate) standalone: fn() -> String,
    /// The modules that a source seems to import.
    pub(crate) guess_imports: fn(&str) -> Vec<String>,
    /// Words that show that a source, or a library on its behalf, may open the source's own file.
    pub(crate) own_file_words: &'static [&'static str],
    /// Whether its wrapper needs the names in a handler's folder, as a module there may hide one that is loaded.
    pub(crate) needs_folder_listing: bool,
    /// What the interpreter prints as it dies at the end of the heap that it was given, if it has one.
    pub(crate) out_of_memory: Option<&'static str>,
    /// What it prints as it dies for want of a thread to start with, if it needs any.
    pub(crate) out_of_threads: Option<&'static str>,
    pub(crate) stacks: StackRules,
    pub(crate) program: Program,
    /// How a process for a call is started.
    pub(crate) leader: Invocation,
    pub(crate) parent: WarmParent,
    /// How the interpreter that runs cells is started.
    pub(crate) cells: Invocation,
    pub(crate) packages: PackageRules,
    pub(crate) scripts: ScriptRules,
    #[cfg(feature = "wasi")]
    pub(crate) wasi_engine: WasiEngine,
}

/// How to read the stack that a wrapper gives before a timeout: one frame a line, the innermost first.
pub(crate) struct StackRules {
    /// Whether a started process needs the forker's library to give it.
    pub(crate) needs_library: bool,
    /// What marks a frame that is not shown.
    pub(crate) hidden: &'static [&'static str],
    /// What stands between a file's name and the line number.
    pub(crate) before_line: &'static str,
    /// How the language's own tracebacks start, and in which order they go.
    pub(crate) heading: &'static str,
    pub(crate) is_innermost_last: bool,
}

/// How a whole script is run, with no wrapper.
pub(crate) struct ScriptRules {
    /// The extension to save it under, from the extension that it came with and its text.
    pub(crate) extension: fn(&OsStr, &str) -> &'static str,
    /// Variables that scripts of every language get, as any of them may start this interpreter.
    pub(crate) env: &'static [(&'static str, &'static str)],
    /// Files that adapt it to the sandbox, which it loads by itself if its search variable names their folder.
    pub(crate) start_hook: &'static [File],
    /// Whether its imports ignore the search variable, and find packages only in a `node_modules` near its file.
    pub(crate) needs_node_modules: bool,
}

/// The interpreter that is embedded for the WASI runtime.
#[cfg(feature = "wasi")]
pub(crate) struct WasiEngine {
    pub(crate) guest: handler_wasi::Guest,
    /// What a check calls it.
    pub(crate) name: &'static str,
    /// Whether assembling it takes a temp folder when the cache cannot be used.
    pub(crate) needs_temp_dir: bool,
}

/// How the interpreter is found and asked to describe itself.
pub(crate) struct Program {
    /// The oldest version that works, as people name it.
    pub(crate) oldest: &'static str,
    /// The names to look for on `PATH`, the usual one first.
    pub(crate) names: &'static [&'static str],
    /// What the real program's file may be called, without its version.
    pub(crate) file_stems: &'static [&'static str],
    /// The file that marks a virtual environment, if it has those.
    pub(crate) environment_marker: Option<&'static str>,
    pub(crate) probe_arguments: &'static [&'static str],
    /// The wrapper's files that the probe compiles, and those that are run as they are.
    pub(crate) compiled_files: &'static [File],
    pub(crate) plain_files: &'static [File],
    /// The further files of the interpreter that runs cells, likewise.
    pub(crate) compiled_cell_files: &'static [File],
    pub(crate) plain_cell_files: &'static [File],
}

impl Program {
    pub(crate) fn files_to_compile(&self) -> impl Iterator<Item = &'static File> {
        self.compiled_files.iter().chain(self.compiled_cell_files)
    }
}

/// The interpreter's flags, a file of the wrapper, and that file's arguments.
pub(crate) struct Invocation {
    pub(crate) flags: &'static [&'static [&'static str]],
    pub(crate) file: &'static str,
    pub(crate) arguments: &'static [&'static str],
}

pub(crate) struct WarmParent {
    pub(crate) invocation: Invocation,
    /// Whether it imports the modules of the `preload` setting.
    pub(crate) takes_preload: bool,
    /// Whether it puts the packages on its own search path, once none can stand in for a module of ours.
    pub(crate) adds_packages: bool,
    /// Whether it has threads, so that a fork could hang and must answer before it gets a call.
    pub(crate) has_threads: bool,
    pub(crate) why_not_fork: fn(&ForkFacts) -> Option<String>,
}

/// What decides whether a pool's processes can be forked.
pub(crate) struct ForkFacts<'a> {
    /// What the probe said.
    pub(crate) can_fork: bool,
    pub(crate) version: &'a str,
    /// The `fork_node` setting.
    pub(crate) fork_node: bool,
    pub(crate) packages: Option<&'a Path>,
    /// Looks up a variable that the parent would start with.
    pub(crate) variable: &'a dyn Fn(&str) -> Option<String>,
}

pub(crate) struct PackageRules {
    pub(crate) parse: fn(&str) -> Option<Requirement>,
    pub(crate) examples: &'static str,
    /// What marks a package as this language's, in a list that may hold those of several.
    pub(crate) prefix: Option<&'static str>,
    /// Whether two requirements may name one package, and then both hold.
    pub(crate) may_repeat: bool,
    /// The key of the setting that lists the packages which every call has.
    pub(crate) base_setting: &'static str,
    /// The folder, within a set, of its packages' programs.
    pub(crate) programs_folder: &'static str,
    /// The command that people install packages with.
    pub(crate) usual_installer: &'static str,
    /// What joins a name to one exact version.
    pub(crate) pin_sign: &'static str,
    /// The variable that makes the interpreter find a set, and the folder within the set that it names.
    pub(crate) search_variable: &'static str,
    pub(crate) search_folder: Option<&'static str>,
    /// The extension of a set's files that run as the interpreter starts, and the set's folder whose hook runs them.
    pub(crate) startup_files: Option<(&'static str, &'static str)>,
    /// What a source has if it changes the search path by itself.
    pub(crate) own_search_path: &'static str,
    /// How many parts of the interpreter's version a set depends on.
    pub(crate) version_parts: usize,
    pub(crate) manifest: ManifestRules,
    /// The files of the program that installs a set, the one to start first.
    pub(crate) installer: &'static [File],
    /// The program that runs a package's own build, in a sandbox.
    pub(crate) builder: File,
    pub(crate) no_installer_hint: &'static str,
    pub(crate) failure_hint: Option<&'static str>,
    /// What a set for the WASI runtime is installed for, and the program that prepares it there, if it needs one.
    pub(crate) wasi_target: &'static str,
    pub(crate) wasi_preparer: Option<File>,
    /// The top-level module that a name belongs to.
    pub(crate) top_module: fn(&str) -> String,
    /// The package that probably has a module which an import missed.
    pub(crate) provider: fn(&str) -> Option<String>,
    /// How a line starts that names a missing module, and within how many of a script's last lines it stands.
    pub(crate) missing_module_lines: (&'static [&'static str], usize),
}

impl PackageRules {
    /// What to put in [`Self::search_variable`] for the packages in this folder.
    pub(crate) fn search_entry(&self, folder: &Path) -> PathBuf {
        self.search_folder.map_or_else(|| folder.into(), |inner| folder.join(inner))
    }
}
