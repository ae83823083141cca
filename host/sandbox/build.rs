//! Builds the supervisor, which the library embeds so that there is no helper to install.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Output};

fn main() {
    println!("cargo::rerun-if-changed=supervisor");
    // A static program starts and forks sooner, but not every distribution installs a static C library.
    let built = Some(compile(true)).filter(|output| output.status.success()).unwrap_or_else(|| compile(false));
    assert!(built.status.success(), "cannot build the supervisor:\n{}", String::from_utf8_lossy(&built.stderr));
}

fn compile(statically: bool) -> Output {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo did not set {name}"));
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["supervisor/main.rs", "--edition=2024", "--crate-name=supervisor", "--target"]).arg(variable("TARGET"));
    rustc.args(["-Cpanic=abort", "-Cstrip=symbols"]);
    if variable("OPT_LEVEL") != "0" {
        rustc.args(["-Copt-level=2", "-Clto", "-Ccodegen-units=1"]);
    }
    if statically {
        rustc.arg("-Ctarget-feature=+crt-static");
    }
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.arg("-o").arg(PathBuf::from(variable("OUT_DIR")).join("supervisor"));
    rustc.output().unwrap_or_else(|why| panic!("cannot run rustc: {why}"))
}
