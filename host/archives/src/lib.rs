//! Internal to `handler`: fetches an archive for a build script with cargo or npm, and checks it against its pin.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use sha2::{Digest, Sha256};

/// The result of a step of a build script.
pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Names a folder that already holds the archives, for a build with no network.
pub const OFFLINE_DIR: &str = "HANDLER_ENGINE_ARCHIVES";

/// Where an archive is published.
pub enum Registry {
    /// crates.io.
    Cargo,
    /// npm.
    Npm,
}

/// One version of a package.
pub struct Archive {
    /// Where it is published.
    pub registry: Registry,
    /// Its name and version, as `name@version`.
    pub package: &'static str,
    /// The name of the file that its registry's tool saves.
    pub file_name: &'static str,
    /// The SHA-256 of that file.
    pub sha256: &'static str,
}

impl Archive {
    /// Where it should lie, in a build with no network.
    pub fn offline_path(&self) -> Option<PathBuf> {
        env::var_os(OFFLINE_DIR).map(|folder| Path::new(&folder).join(self.file_name))
    }

    /// The wanted files, by their paths within the package. `out` is a folder for downloads.
    pub fn read(&self, out: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<BTreeMap<String, Vec<u8>>> {
        let path = match (self.offline_path(), &self.registry) {
            (Some(path), _) => path,
            (None, Registry::Cargo) => self.fetch_with_cargo(out)?,
            (None, Registry::Npm) => self.fetch_with_npm(out)?,
        };
        let bytes = fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        let digest: String = Sha256::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        if digest != self.sha256 {
            return Err(format!("{} has the sha256 {digest}, not {}", path.display(), self.sha256).into());
        }
        let mut files = BTreeMap::new();
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(&bytes[..])).entries()? {
            let mut entry = entry?;
            let name = entry.path()?.components().skip(1).collect::<PathBuf>().to_string_lossy().into_owned();
            if is_wanted(&name) {
                entry.read_to_end(files.entry(name).or_default())?;
            }
        }
        Ok(files)
    }

    /// Fails the build, and says how to do without the download.
    pub fn report_failure(&self, error: &dyn Error, feature: &str) {
        println!("cargo::error=cannot get {}: {error}", self.package);
        println!("cargo::error=put {} in a folder and set {OFFLINE_DIR} to its absolute path", self.file_name);
        println!("cargo::error=or build without the `{feature}` feature");
    }

    /// `cargo info` downloads a crate without building it, or any of its dependencies.
    fn fetch_with_cargo(&self, out: &Path) -> Result<PathBuf> {
        let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
        let cache = home.ok_or("cargo's home folder is unknown")?.join("registry/cache");
        let downloaded = || {
            let registries = fs::read_dir(&cache).ok()?.flatten();
            registries.map(|registry| registry.path().join(self.file_name)).find(|path| path.is_file())
        };
        if downloaded().is_none() {
            run(Command::new(env::var("CARGO")?).args(["info", "--registry", "crates-io", self.package]), out)?;
        }
        Ok(downloaded().ok_or_else(|| format!("cargo did not download it into {}", cache.display()))?)
    }

    fn fetch_with_npm(&self, out: &Path) -> Result<PathBuf> {
        let options = ["--ignore-scripts", "--prefer-offline", "--loglevel=error", "--pack-destination"];
        run(Command::new("npm").args(["pack", self.package]).args(options).arg(out), out)?;
        Ok(out.join(self.file_name))
    }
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
