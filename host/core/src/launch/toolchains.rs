//! What a confined shell needs to use the programs on the operator's `PATH`.
//!
//! Folders are granted by name from fixed lists, never an installation as a whole: its top often holds credentials,
//! as `~/.cargo` and a conda prefix do.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

/// What the programs in a `bin` folder load from beside it.
const BESIDE_BIN: &[&str] = &["lib", "lib64", "libexec", "include"];
/// Any of these beside `bin` marks a folder that holds one toolchain and nobody's documents.
const TOOLCHAIN_SIGNS: &[&str] =
    &["pyvenv.cfg", "conda-meta", "include/node", "pkg/tool", "jmods", "lib/rustlib", "lib/ruby"];
const IN_TOOLCHAIN: &[&str] = &[
    "pyvenv.cfg",
    "share",
    "conda-meta",
    "ssl/cacert.pem",
    "ssl/cert.pem",
    "x86_64-conda-linux-gnu",
    "aarch64-conda-linux-gnu",
    "pkg/tool",
    "pkg/include",
    "src",
    "go.env",
    "VERSION",
    "conf",
    "jmods",
    "release",
];
/// What pyenv, rbenv, nodenv, asdf and mise keep beside their `shims`.
const BESIDE_SHIMS: &[&str] =
    &["versions", "version", "installs", "bin", "libexec", "lib", "plugins", "pyenv.d", "rbenv.d", "nodenv.d"];
/// Variables that say where a toolchain is, and nothing secret.
const VARIABLES: &[&str] = &[
    "RUSTUP_TOOLCHAIN",
    "PYENV_VERSION",
    "RBENV_VERSION",
    "NODENV_VERSION",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "JAVA_HOME",
    "GOROOT",
];

pub(crate) struct Toolchains {
    pub(crate) read: BTreeSet<PathBuf>,
    pub(crate) env: BTreeMap<OsString, OsString>,
    /// Cargo's downloaded crates.
    pub(crate) crates: Option<PathBuf>,
}

#[derive(Default)]
struct Search {
    read: BTreeSet<PathBuf>,
    env: BTreeMap<OsString, OsString>,
    home: Option<PathBuf>,
    private: Vec<PathBuf>,
    writable: Vec<PathBuf>,
    visited: BTreeSet<PathBuf>,
}

impl Toolchains {
    /// Looks through this process's `PATH`. Nothing that holds or lies within a `private` path is granted, nor
    /// anything reached through a `writable` folder, where an earlier session may have planted a link.
    pub(crate) fn find(private: Vec<PathBuf>, writable: Vec<PathBuf>) -> Self {
        let home = folder_in("HOME");
        let real_home = home.as_ref().and_then(|home| home.canonicalize().ok());
        let (mut found, mut crates) = (Search { home: real_home, private, writable, ..Search::default() }, None);
        let folders = path_folders();
        for folder in &folders {
            found.add_programs(folder, true);
        }
        for name in VARIABLES {
            found.env.extend(std::env::var_os(name).map(|value| (name.into(), value)));
        }
        let in_home = |variable, name| folder_in(variable).or_else(|| Some(home.as_ref()?.join(name)));
        if folders.iter().any(|folder| folder.join("cargo").exists()) {
            if let Some(rustup) = in_home("RUSTUP_HOME", ".rustup").filter(|rustup| rustup.exists()) {
                found.add_within(&rustup, &["toolchains", "settings.toml"]);
                found.env.insert("RUSTUP_HOME".into(), rustup.into());
                found.env.insert("RUSTUP_AUTO_INSTALL".into(), "0".into());
            }
            crates = in_home("CARGO_HOME", ".cargo")
                .map(|cargo| cargo.join("registry"))
                .filter(|path| found.may_grant(path));
        }
        Self { read: found.read, env: found.env, crates }
    }

    /// Narrows a version manager's installations to their programs. Their other files may hold a registry's password.
    pub(crate) fn without_settings(mut self) -> Self {
        let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_whole = |path: &PathBuf| path.ends_with("versions") || path.ends_with("installs");
        for folder in Vec::from_iter(self.read.extract_if(.., is_whole)) {
            let versions = match folder.ends_with("installs") {
                true => Vec::from_iter(entries(folder).flat_map(entries)),
                false => Vec::from_iter(entries(folder)),
            };
            let parts = versions.iter().flat_map(|top| BESIDE_BIN.iter().chain(&["bin"]).map(|name| top.join(name)));
            self.read.extend(parts.filter(|part| part.symlink_metadata().is_ok_and(|it| it.is_dir())));
        }
        self
    }
}

impl Search {
    fn add_programs(&mut self, folder: &Path, follow_links: bool) {
        if !self.visited.insert(folder.to_owned()) || !self.add(folder) {
            return;
        }
        let Some(top) = folder.parent() else { return };
        if folder.ends_with("shims") {
            self.add_within(top, BESIDE_SHIMS);
            for (name, variable) in [(".pyenv", "PYENV_ROOT"), (".rbenv", "RBENV_ROOT"), (".asdf", "ASDF_DATA_DIR")] {
                if top.ends_with(name) {
                    self.env.insert(variable.into(), top.into());
                }
            }
        } else if folder.ends_with("bin") || folder.ends_with("sbin") {
            // In a home folder itself, even these names may be somebody's own work.
            if top.canonicalize().ok() != self.home {
                self.add_within(top, BESIDE_BIN);
                if TOOLCHAIN_SIGNS.iter().any(|sign| top.join(sign).exists()) {
                    self.add_within(top, IN_TOOLCHAIN);
                }
            }
        }
        // The system's own folders are large, and their links stay within what every call may read.
        if follow_links && !["/usr/bin", "/usr/sbin", "/bin", "/sbin"].iter().any(|system| folder == Path::new(system))
        {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            for link in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())) {
                self.add_link(&link.path());
            }
        }
    }

    /// A link leads to a program of pipx, Homebrew or a virtual environment's base, say.
    fn add_link(&mut self, link: &Path) {
        use std::os::unix::fs::PermissionsExt;
        let Ok(program) = link.canonicalize() else { return };
        let runs = program.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
        // Only an installation's own `bin` counts: a link into a project must not open that project.
        if let Some(folder) = program.parent().filter(|folder| runs && folder.ends_with("bin")) {
            self.add_programs(folder, false);
        }
    }

    fn add_within(&mut self, top: &Path, names: &[&str]) {
        let Ok(real_top) = top.canonicalize() else { return };
        for path in names.iter().map(|name| top.join(name)) {
            if path.canonicalize().is_ok_and(|real| real.starts_with(&real_top)) {
                self.add(&path);
            }
        }
    }

    fn add(&mut self, path: &Path) -> bool {
        let granted = self.may_grant(path);
        self.read.extend(granted.then(|| path.to_owned()));
        granted
    }

    fn may_grant(&self, path: &Path) -> bool {
        let Ok(real) = path.canonicalize() else { return false };
        let within = |path: &Path, folders: &[PathBuf]| folders.iter().any(|folder| path.starts_with(folder));
        let too_wide =
            real.parent().is_none() || self.home.iter().chain(&self.private).any(|kept| kept.starts_with(&real));
        let changeable =
            path.ancestors().filter_map(|part| part.canonicalize().ok()).any(|part| within(&part, &self.writable));
        !too_wide && !changeable && !within(&real, &self.private)
    }
}

fn folder_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

pub(crate) fn path_folders() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    std::env::split_paths(&path).filter(|folder| folder.is_absolute()).collect()
}

/// A git settings file with the operator's name and address, and none of their other settings.
pub(crate) async fn git_identity() -> Option<String> {
    let mut git = tokio::process::Command::new("git");
    git.args(["config", "--null", "--get-regexp", r"^(user\.(name|email)|init\.defaultbranch)$"]);
    // From a neutral folder, so that no repository's settings are read.
    git.current_dir("/").env_remove("GIT_DIR").stdin(std::process::Stdio::null()).kill_on_drop(true);
    // This git is not confined, and the operator's PATH may lead into a folder that scripts can write to.
    git.env("PATH", "/usr/local/bin:/usr/bin:/bin:/run/current-system/sw/bin");
    let output = tokio::time::timeout(std::time::Duration::from_secs(10), git.output()).await.ok()?.ok()?;
    // This file takes the place of the system's.
    let mut settings = "[include]\n\tpath = /etc/gitconfig\n".to_owned();
    for entry in String::from_utf8_lossy(&output.stdout).split_terminator('\0') {
        let Some(((section, key), value)) =
            entry.split_once('\n').and_then(|(name, value)| Some((name.split_once('.')?, value)))
        else {
            continue;
        };
        let value = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        settings += &format!("[{section}]\n\t{key} = \"{value}\"\n");
    }
    Some(settings)
}
