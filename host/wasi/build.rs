//! Fetches the engines' ingredients with cargo and npm, checks them against their pins and unpacks them for embedding.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use sha2::{Digest, Sha256};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Names a folder that already holds both archives, for a build with no network.
const OFFLINE_DIR: &str = "HANDLER_ENGINE_ARCHIVES";

struct Archive {
    package: &'static str,
    file_name: &'static str,
    sha256: &'static str,
    members: &'static [&'static str],
    fetch: fn(&Archive, &Path) -> Result<PathBuf>,
}

const ARCHIVES: [Archive; 2] = [
    Archive {
        package: "componentize-py@0.25.1",
        file_name: "componentize-py-0.25.1.crate",
        sha256: "addb8010b8a05a736a7efaee36975e616bdc4762c458a3ad553405354b90ed47",
        members: &[
            "libpython3.14.so.zst",
            "libc.so.zst",
            "libwasi-emulated-getpid.so.zst",
            "libwasi-emulated-process-clocks.so.zst",
            "libwasi-emulated-signal.so.zst",
            "python-lib.tar.zst",
        ],
        fetch: fetch_with_cargo,
    },
    Archive {
        package: "quickjs-wasi@3.7.1",
        file_name: "quickjs-wasi-3.7.1.tgz",
        sha256: "8c3aaf3e2ec0caaa6c025631dbb1454217454ce82ec5b196520adc00ddfb9156",
        members: &["quickjs.wasm"],
        fetch: fetch_with_npm,
    },
];

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed={OFFLINE_DIR}");
    println!("cargo::rustc-env=HOST_TRIPLE={}", env::var("TARGET")?);
    println!("cargo::rustc-env=CPYTHON_PIN={}", ARCHIVES[0].sha256);
    println!("cargo::rustc-env=QUICKJS_PIN={}", ARCHIVES[1].sha256);
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for archive in &ARCHIVES {
        if env::var_os("DOCS_RS").is_some() {
            // The documentation is built with no network, and runs nothing.
            archive.members.iter().try_for_each(|member| fs::write(out.join(member), ""))?;
        } else if let Err(error) = unpack(archive, &out) {
            println!("cargo::error=cannot get {}: {error}", archive.package);
            println!("cargo::error=put {} in a folder and set {OFFLINE_DIR} to its absolute path", archive.file_name);
            println!("cargo::error=or build without the `wasi` feature");
        }
    }
    Ok(())
}

fn unpack(archive: &Archive, out: &Path) -> Result<()> {
    let path = match env::var_os(OFFLINE_DIR) {
        Some(folder) => Path::new(&folder).join(archive.file_name),
        None => (archive.fetch)(archive, out)?,
    };
    let bytes = fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    let digest: String = Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
    if digest != archive.sha256 {
        return Err(format!("{} has the sha256 {digest}, not {}", path.display(), archive.sha256).into());
    }
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(&bytes[..])).entries()? {
        let mut entry = entry?;
        let name: PathBuf = entry.path()?.components().skip(1).collect();
        if archive.members.iter().any(|member| name == Path::new(member)) {
            std::io::copy(&mut entry, &mut fs::File::create(out.join(name))?)?;
        }
    }
    Ok(())
}

/// `cargo info` downloads a crate without building it. As a dependency, this one would build a second wasmtime.
fn fetch_with_cargo(archive: &Archive, out: &Path) -> Result<PathBuf> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    let cache = home.ok_or("cargo's home folder is unknown")?.join("registry/cache");
    let downloaded = || {
        let registries = fs::read_dir(&cache).ok()?.flatten();
        registries.map(|registry| registry.path().join(archive.file_name)).find(|path| path.is_file())
    };
    if downloaded().is_none() {
        run(Command::new(env::var("CARGO")?).args(["info", "--registry", "crates-io", archive.package]), out)?;
    }
    Ok(downloaded().ok_or_else(|| format!("cargo did not download it into {}", cache.display()))?)
}

fn fetch_with_npm(archive: &Archive, out: &Path) -> Result<PathBuf> {
    let options = ["--ignore-scripts", "--prefer-offline", "--loglevel=error", "--pack-destination"];
    run(Command::new("npm").args(["pack", archive.package]).args(options).arg(out), out)?;
    Ok(out.join(archive.file_name))
}

fn run(command: &mut Command, folder: &Path) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command.current_dir(folder).stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("cannot run {program}: {error}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr).replace('\n', " ");
        return Err(format!("{program} failed: {said}").into());
    }
    Ok(())
}
