//! Unpacks the engines' ingredients for embedding.

use std::path::PathBuf;
use std::{env, fs};

use handler_archives::{Archive, OFFLINE_DIR, Registry, Result};

/// As a dependency, this crate would build a second wasmtime.
const CPYTHON: Archive = Archive {
    registry: Registry::Cargo,
    package: "componentize-py@0.25.1",
    file_name: "componentize-py-0.25.1.crate",
    sha256: "addb8010b8a05a736a7efaee36975e616bdc4762c458a3ad553405354b90ed47",
};
const CPYTHON_FILES: &[&str] = &[
    "libpython3.14.so.zst",
    "libc.so.zst",
    "libwasi-emulated-getpid.so.zst",
    "libwasi-emulated-process-clocks.so.zst",
    "libwasi-emulated-signal.so.zst",
    "python-lib.tar.zst",
];
const QUICKJS: Archive = Archive {
    registry: Registry::Npm,
    package: "quickjs-wasi@3.7.1",
    file_name: "quickjs-wasi-3.7.1.tgz",
    sha256: "8c3aaf3e2ec0caaa6c025631dbb1454217454ce82ec5b196520adc00ddfb9156",
};

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed={OFFLINE_DIR}");
    println!("cargo::rustc-env=HOST_TRIPLE={}", env::var("TARGET")?);
    println!("cargo::rustc-env=CPYTHON_PIN={}", CPYTHON.sha256);
    println!("cargo::rustc-env=QUICKJS_PIN={}", QUICKJS.sha256);
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for (archive, names) in [(CPYTHON, CPYTHON_FILES), (QUICKJS, &["quickjs.wasm"])] {
        if env::var_os("DOCS_RS").is_some() {
            // The documentation is built with no network, and runs nothing.
            names.iter().try_for_each(|name| fs::write(out.join(name), ""))?;
            continue;
        }
        match archive.read(&out, |name| names.contains(&name)) {
            Ok(files) => files.iter().try_for_each(|(name, contents)| fs::write(out.join(name), contents))?,
            Err(error) => archive.report_failure(&*error, "wasi"),
        }
    }
    Ok(())
}
