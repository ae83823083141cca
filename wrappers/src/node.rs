//! The JavaScript files, joined into single scripts because one file starts fastest.

use crate::File;

/// A JavaScript object that holds the named files of `node/` as functions. V8 compiles one in brackets at once,
/// instead of scanning it first. It also reads a script faster if all of it is ASCII.
macro_rules! files {
    ($($name:literal),+) => {
        concat!(
            "{ __proto__: null,\n",
            $(
                "\"./", $name, "\": (function (module, require) {\n",
                include_str!(concat!("../node/", $name)),
                "}),\n",
            )+
            "}",
        )
    };
}

/// A JavaScript expression whose value is a `require` for the named files, and for those of `warm.cjs`.
/// Other names go to the `require` in scope, if there is one.
macro_rules! bundle {
    ($($name:literal),+) => {
        concat!(
            "((files, outer) => {\n",
            "  const loaded = { __proto__: null };\n",
            "  return function load(name) {\n",
            "    if (!files[name] && name[0] === \".\") Object.assign(files, outer(\"./warm.cjs\"));\n",
            "    if (!files[name]) return outer(name);\n",
            "    if (!loaded[name]) files[name]((loaded[name] = { exports: {} }), load);\n",
            "    return loaded[name].exports;\n",
            "  };\n",
            "})(",
            files!($($name),+),
            ", typeof require === \"function\" ? require : undefined)",
        )
    };
}

/// The files that only a long-lived host needs, which a one-off call is spared from parsing.
macro_rules! program_warm_files {
    () => {
        files!("learn.js", "rehearse.js", "hold.js", "prepare.js", "internals.js", "parent.js")
    };
}

/// A script for Node that starts from the file `$entry`.
macro_rules! program {
    ($entry:literal) => {
        concat!(
            bundle!(
                "values.js",
                "load.js",
                "errors.js",
                "context.js",
                "parameters.js",
                "styles.js",
                "typed.js",
                "targets.js",
                "typescript.js",
                "call.js",
                "channel.js",
                "logs.js",
                "packages.js",
                "engine.js",
                "esm.js",
                "process.js",
                "serve.js",
                "stack.js",
                $entry
            ),
            "(\"./",
            $entry,
            "\");\n",
        )
    };
}

/// The files that need nothing from Node, as an expression whose value is their `require`.
/// Start from `require("./call.js").Handler`.
pub const JS_SHARED: &str = bundle!(
    "values.js",
    "load.js",
    "errors.js",
    "context.js",
    "parameters.js",
    "styles.js",
    "typed.js",
    "targets.js",
    "typescript.js",
    "call.js"
);

/// What a Node process runs: `node NODE_ARGS main.cjs`, or `node NODE_ARGS NODE_PARENT_ARGS main.cjs --parent TASK`.
pub const NODE_FILES: &[File] = &[
    File { name: "main.cjs", text: program!("main.js") },
    File { name: "warm.cjs", text: concat!("module.exports = ", program_warm_files!(), ";\n") },
];

/// What keeps a session's Node cells: `node NODE_CELL_ARGS cell.cjs`.
pub const NODE_CELL_FILES: &[File] = &[File {
    name: "cell.cjs",
    text: concat!(
        bundle!(
            "values.js",
            "load.js",
            "errors.js",
            "context.js",
            "targets.js",
            "typescript.js",
            "channel.js",
            "logs.js",
            "packages.js",
            "engine.js",
            "esm.js",
            "cell-channel.js",
            "cell-display.js",
            "cell-errors.js",
            "cell-interrupts.js",
            "cell-modules.js",
            "cell-parse.js",
            "cell-rewrite.js",
            "cell-run.js",
            "cell-scope.js",
            "cell.js"
        ),
        "(\"./cell.js\");\n",
    ),
}];

/// The cell interpreter's flags. It parses cells with Node's own parser, which is internal. An interrupt may stop
/// a callback midway, which Node's check of its async stack would treat as fatal.
pub const NODE_CELL_ARGS: &[&str] =
    &["--experimental-vm-modules", "--expose-internals", "--no-force-async-hooks-checks"];

/// The program that describes an interpreter.
pub const NODE_PROBE: File = File { name: "probe.js", text: include_str!("../node/probe.js") };

/// The program that installs packages with npm.
pub const NODE_INSTALLER: &[File] = &[File { name: "install.cjs", text: include_str!("../node/install.js") }];

/// The program that runs packages' install scripts, in a sandbox.
pub const NODE_BUILDER: File = File { name: "build.cjs", text: include_str!("../node/build.js") };

/// Node's flags. This one lets a source with no file load as an ES module.
pub const NODE_ARGS: &[&str] = &["--experimental-vm-modules"];

/// A parent's further flags. V8 collects a small heap far more often than a large one, which a fork with no helper
/// threads pays for in full. This is the growth that V8 picks for a large heap; the heap's limit still holds.
pub const NODE_PARENT_ARGS: &[&str] = &["--expose-internals", "--heap-growing-percent=300"];

const STANDALONE_HEADER: &str = r#"#!/usr/bin/env node
// Runs one Node handler: JSON on stdin, JSON on stdout, logs on stderr. Made by `handler wrapper node`.
//
//     echo '{"source": "exports.handler = (input) => input", "input": 1}' | node wrapper.cjs
//     echo '{"n": 1}' | node wrapper.cjs my_handler.js
//
// A failure prints {"error": {"kind", "message", ...}} and exits 1, or 2 for a bad request.
// Nothing here confines the handler or limits its time.
"#;

/// The Node wrapper as one file that runs with no host.
pub fn node_standalone() -> String {
    [STANDALONE_HEADER, program!("standalone.js")].concat()
}
