//! The Python files.

use crate::File;

macro_rules! embed {
    ($name:literal) => {
        File { name: $name, text: include_str!(concat!("../python/", $name)) }
    };
}

/// The modules that need nothing from a process, and so serve WASI too. Start from `_handler_call.Handler`.
pub const PYTHON_SHARED: &[File] =
    &[VALUES, CONVERT, LOAD, CONTEXT, ARGUMENTS, FILES, FOLDER, SHAPES, TYPED, CALL, ERRORS, SCRIPT];

/// The modules of a Python process, which go in one folder. `_handler_main` is the entry point.
pub const PYTHON_FILES: &[File] = &[
    VALUES, CONVERT, LOAD, CALL, ERRORS, SCRIPT, POOLS, MAIN, PARENT, ORIGINS, TESTED, READS, HOLD, CHART, FRESH,
    SHADOW, AHEAD, CONTEXT, ARGUMENTS, FILES, FOLDER, SHAPES, TYPED,
];

/// The cell interpreter's modules, which go in one folder with [`PYTHON_FILES`]. `_handler_cell` is the entry point.
pub const PYTHON_CELL_FILES: &[File] = &[
    embed!("_handler_cell.py"),
    embed!("_handler_cell_channel.py"),
    embed!("_handler_cell_convert.py"),
    embed!("_handler_cell_display.py"),
    embed!("_handler_cell_errors.py"),
    embed!("_handler_cell_figures.py"),
    embed!("_handler_cell_functions.py"),
    embed!("_handler_cell_hooks.py"),
    embed!("_handler_cell_imports.py"),
    embed!("_handler_cell_ipython.py"),
    embed!("_handler_cell_libraries.py"),
    embed!("_handler_cell_loop.py"),
    embed!("_handler_cell_magics.py"),
    embed!("_handler_cell_process.py"),
    embed!("_handler_cell_run.py"),
    embed!("_handler_cell_shell.py"),
    embed!("_handler_cell_syntax.py"),
    embed!("_handler_cell_values.py"),
];

/// For a Python that runs with no wrapper. It loads these by itself if their folder is on `PYTHONPATH`.
pub const PYTHON_START_HOOK: &[File] = &[File { name: "sitecustomize.py", ..embed!("_handler_site.py") }, POOLS];

/// The program that describes an interpreter and compiles [`PYTHON_FILES`] for it.
pub const PYTHON_PROBE: File = embed!("probe.py");

/// The program that installs packages with uv or pip.
pub const PYTHON_INSTALLER: &[File] =
    &[embed!("install.py"), embed!("install_tools.py"), embed!("install_builds.py"), embed!("install_contents.py")];

/// The program that builds a wheel from a package's source, in a sandbox.
pub const PYTHON_BUILDER: File = embed!("build_wheel.py");

const PARENT: File = embed!("_handler_parent.py");
const VALUES: File = embed!("_handler_values.py");
const CONVERT: File = embed!("_handler_convert.py");
const LOAD: File = embed!("_handler_load.py");
const CONTEXT: File = embed!("_handler_context.py");
const ARGUMENTS: File = embed!("_handler_arguments.py");
const FILES: File = embed!("_handler_files.py");
const FOLDER: File = embed!("_handler_folder.py");
const SHAPES: File = embed!("_handler_shapes.py");
const TYPED: File = embed!("_handler_typed.py");
const CALL: File = embed!("_handler_call.py");
const ERRORS: File = embed!("_handler_errors.py");
const SCRIPT: File = embed!("_handler_script.py");
const POOLS: File = embed!("_handler_pools.py");
const MAIN: File = embed!("_handler_main.py");
const ORIGINS: File = embed!("_handler_origins.py");
const TESTED: File = embed!("_handler_tested.py");
const READS: File = embed!("_handler_reads.py");
const HOLD: File = embed!("_handler_hold.py");
const CHART: File = embed!("_handler_chart.py");
const FRESH: File = embed!("_handler_fresh.py");
const SHADOW: File = embed!("_handler_shadow.py");
const AHEAD: File = embed!("_handler_ahead.py");

/// The Python wrapper as one file that runs with no host.
pub fn python_standalone() -> String {
    let modules = [
        VALUES,
        CONVERT,
        LOAD,
        CONTEXT,
        ARGUMENTS,
        FOLDER,
        CALL,
        ERRORS,
        POOLS,
        MAIN,
        embed!("_handler_standalone.py"),
    ]
    .map(|file| {
        let text = file.text.replace('\\', r"\\").replace("'''", r"\'\'\'");
        format!("SOURCES[\"{}\"] = '''\\\n{text}'''\n", file.name.trim_end_matches(".py"))
    });
    embed!("standalone.py").text.replacen("# The modules go here.\n", &modules.join("\n"), 1)
}
