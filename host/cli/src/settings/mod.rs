//! Settings. Flags beat `HANDLER_*` variables, which beat the chosen profile, the project's file, and the user's.

mod file;
mod host;
mod policy;
pub(crate) mod section;
mod sections;
mod value;

use std::path::{Path, PathBuf};

use handler_host::{Ceiling, Error, Host, HostBuilder, Limits, Places, Policy};

pub(crate) use self::host::HostSettings;
pub(crate) use self::policy::PolicySettings;
pub(crate) use self::section::section;
use self::section::{Section, Setting};
pub(crate) use self::sections::{Grantable, Sections};
pub(crate) use self::value::{Pause, Program, Size, Value, Variable, flag};
use crate::exit::invalid;
use crate::flags::PolicyFlags;

/// What the top of a file, a profile and the flags can set.
pub(crate) type Profile = (PolicySettings, HostSettings);
/// What a file and the variables can set.
pub(crate) type Document = (Profile, Sections);

/// One source of a policy.
#[derive(Clone)]
struct Layer {
    policy: PolicySettings,
    /// The project's file that it came from, if it can only tighten.
    untrusted: Option<PathBuf>,
}

/// The settings of one run of the command, from every source.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    /// The tables of the trusted files and their variables. A command lays its own flags over its table.
    pub(crate) sections: Sections,
    pub(crate) host: HostSettings,
    /// Lowest first.
    layers: Vec<Layer>,
    refusal: Option<String>,
    config: Option<PathBuf>,
    /// The trusted files that were read, lowest first.
    files: Vec<PathBuf>,
}

impl Settings {
    /// Reads the files and variables. A command without POLICY passes `&settings_flags.into()`.
    pub(crate) fn load(flags: &PolicyFlags) -> Result<Self, Error> {
        let (mut config, mut profile) = (flags.settings.config.clone(), flags.settings.profile.clone());
        let mut variables = Document::default();
        if std::env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(b"HANDLER_")) {
            warn_of_misspelt_variables();
            variables.read_env("HANDLER").map_err(invalid)?;
            if config.is_none() {
                config.read_env("HANDLER_CONFIG").map_err(invalid)?;
            }
            if profile.is_none() {
                profile.read_env("HANDLER_PROFILE").map_err(invalid)?;
            }
        }

        let user = Places::from_env().config.map(|folder| folder.join(file::NAME)).filter(|path| file::may_exist(path));
        let is_trusted = |path: &PathBuf| user.iter().chain(&config).any(|trusted| file::is_same(path, trusted));
        let projects = file::find_projects().into_iter().filter(|path| !is_trusted(path)).map(|path| (path, false));
        let trusted = |path: &Option<PathBuf>| path.clone().map(|path| (path, true));
        let files: Vec<_> = trusted(&user).into_iter().chain(projects).chain(trusted(&config)).collect();
        let (mut settings, mut chosen) = (Self { config, ..Self::default() }, Vec::new());
        for (path, trusted) in files {
            let (top, sections) = file::read(&path, trusted, profile.as_deref())?;
            settings.push(top, &path.to_string_lossy(), (!trusted).then(|| path.clone()));
            if let Some(found) = profile.as_ref().and_then(|name| sections.profiles.get(name)) {
                chosen.push((found.clone(), path.clone(), trusted));
            }
            if trusted {
                settings.sections.overlay(sections);
                settings.files.push(path);
            }
        }
        if let Some(name) = profile.filter(|_| chosen.is_empty()) {
            return Err(unknown_profile(&name));
        }
        for (profile, path, trusted) in chosen {
            settings.push(profile, &format!("a profile of {}", path.display()), (!trusted).then_some(path));
        }
        settings.push(variables.0, "HANDLER_ALLOW_EXEC", None);
        settings.sections.overlay(variables.1);
        settings.push(flags.to_profile(), "the flags", None);
        Ok(settings)
    }

    fn push(&mut self, (policy, host): Profile, origin: &str, untrusted: Option<PathBuf>) {
        if host.allow_exec == Some(false) {
            self.refusal = Some(format!("execution is turned off: allow_exec is false in {origin}"));
        }
        if untrusted.is_none() {
            self.host.overlay(host);
        }
        self.layers.push(Layer { policy, untrusted });
    }

    /// The policy. Limits that nothing sets are `defaults`: `Limits::default()` or `Limits::for_builds()`.
    pub(crate) fn policy(&self, defaults: Limits) -> Result<Policy, Error> {
        let mut policy = Policy::default();
        policy.limits = defaults;
        for layer in &self.layers {
            match &layer.untrusted {
                None => layer.policy.apply(&mut policy)?,
                Some(path) => file::warn_of_ignored(path, &layer.policy.tighten(&mut policy)),
            }
        }
        Ok(policy)
    }

    /// Lays a profile of a trusted file over a policy, as for a named handler that has its own.
    pub(crate) fn with_profile(&self, mut policy: Policy, name: &str) -> Result<Policy, Error> {
        let (profile, host) = self.sections.profiles.get(name).ok_or_else(|| unknown_profile(name))?;
        if host.allow_exec == Some(false) {
            let message = format!("execution is turned off: allow_exec is false in the profile {name:?}");
            return Err(Error::new(handler_host::ErrorKind::Denied, message));
        }
        // Its calls would otherwise connect directly, or through another proxy, with no word of that.
        if host.proxy.is_some() && host.proxy != self.host.proxy {
            let message = format!("the profile {name:?} sets proxy, which applies only to a whole server");
            return Err(invalid(message).with_hint("move it to the top of the file"));
        }
        profile.apply(&mut policy).map(|()| policy)
    }

    /// The host's own folders.
    pub(crate) fn places(&self) -> Places {
        let mut places = Places::from_env();
        if let Some(folder) = &self.host.cache_dir {
            places.cache = Some(std::path::absolute(folder).unwrap_or_else(|_| folder.clone()));
        }
        places
    }

    /// A host under this policy, which refuses execution if the settings do, and tells of slow steps on stderr.
    pub(crate) fn host_builder(&self, policy: Policy) -> HostBuilder {
        let builder = Host::builder().policy(policy).places(self.places()).on_progress(crate::print::progress);
        let builder = builder.plugin_compiler(own_program(), ["compile-for-host"]);
        // Audit records and a server's token stay hidden from every command's calls, not just from their own.
        let private = [&self.config, &self.sections.exec.data, &self.sections.serve.data];
        let builder = private.into_iter().flatten().fold(builder, HostBuilder::private_path);
        // Handlers that are folders can then share warm processes.
        let builder = self.sections.serve.handlers.iter().fold(builder, HostBuilder::grantable_root);
        self.host.apply(self.refusal.iter().fold(builder, HostBuilder::refuse_execution))
    }

    /// As [`Self::host_builder`], with another data folder if one is named. The usual one stays private.
    pub(crate) fn host_builder_with_data(&self, policy: Policy, data: Option<&Path>) -> HostBuilder {
        let (builder, mut places) = (self.host_builder(policy), self.places());
        let Some(data) = data else { return builder };
        let usual = places.data.replace(std::path::absolute(data).unwrap_or_else(|_| data.into()));
        usual.into_iter().fold(builder, HostBuilder::private_path).places(places)
    }

    /// The file that `--config` names.
    pub(crate) fn config(&self) -> Option<&Path> {
        self.config.as_deref()
    }

    /// Puts the file and line of a setting before an error about it, if a file has that setting.
    pub(crate) fn locate(&self, keys: &[&str], mut error: Error) -> Error {
        let place = self.files.iter().rev().find_map(|path| file::place_of(path, keys));
        error.message = format!("{}{}: {}", place.unwrap_or_default(), keys.join("."), error.message);
        error
    }

    /// Fails if the settings refuse all execution, as the host would later.
    pub(crate) fn check_execution(&self) -> Result<(), Error> {
        self.refusal.as_ref().map_or(Ok(()), |reason| Err(Error::new(handler_host::ErrorKind::Denied, reason)))
    }

    /// How far a request may go beyond the policy.
    pub(crate) fn ceiling(&self) -> Ceiling {
        self.ceiling_of(self.sections.grantable.clone())
    }

    /// As [`Self::ceiling`], with another table in place of `[grantable]`.
    pub(crate) fn ceiling_of(&self, set: Grantable) -> Ceiling {
        let mut ceiling = Ceiling::default();
        ceiling.grantable.read = set.read.unwrap_or_default();
        ceiling.grantable.write = set.write.unwrap_or_default();
        ceiling.grantable.net = set.net.unwrap_or_default();
        ceiling.allow_install = set.install.unwrap_or(set.packages.is_some());
        ceiling.packages = set.packages;
        ceiling.allow_build = set.build.unwrap_or(false);
        ceiling.max_timeout = set.max_timeout.unwrap_or(ceiling.max_timeout);
        ceiling.max_grace = set.max_grace.map_or(ceiling.max_grace, |Pause(time)| time);
        ceiling.max_memory = set.max_memory.map(|Size(bytes)| bytes);
        ceiling.runtimes = set.runtimes.unwrap_or(ceiling.runtimes);
        // A request must not undo what a project's file tightened.
        for layer in self.layers.iter().filter(|layer| layer.untrusted.is_some()) {
            ceiling.max_timeout = ceiling.max_timeout.min(layer.policy.timeout.unwrap_or(ceiling.max_timeout));
            ceiling.max_grace = layer.policy.grace.map_or(ceiling.max_grace, |Pause(own)| own.min(ceiling.max_grace));
            ceiling.max_memory =
                ceiling.max_memory.map(|cap| layer.policy.memory.map_or(cap, |Size(own)| cap.min(own)));
        }
        ceiling
    }
}

/// An unknown variable is no error, as other programs use the prefix too.
fn warn_of_misspelt_variables() {
    let mut rows = Vec::new();
    Document::describe_keys("", &mut rows);
    let settings = rows.iter().map(|row| row.name.replace('.', "_").to_ascii_uppercase());
    let known: Vec<_> = settings.chain(["CONFIG".into(), "PROFILE".into()]).collect();
    let names = std::env::vars_os().filter_map(|(name, _)| Some(name.to_str()?.strip_prefix("HANDLER_")?.to_owned()));
    for name in names.filter(|name| !known.contains(name)) {
        let distances =
            known.iter().map(|known| (strsim::damerau_levenshtein(&name.to_ascii_uppercase(), known), known));
        if let Some((_, meant)) = distances.min().filter(|(distance, meant)| distance * 5 <= meant.len()) {
            crate::print::warning(&format!("ignoring the variable HANDLER_{name}: did you mean HANDLER_{meant}?"));
        }
    }
}

fn unknown_profile(name: &str) -> Error {
    invalid(format!("there is no profile named {name:?}"))
        .with_hint(format!("add a [profiles.{name}] table to a settings file"))
}

/// The link in `/proc` keeps working after an upgrade replaces the file.
fn own_program() -> PathBuf {
    use std::os::unix::ffi::OsStrExt;
    let link = std::path::Path::new("/proc/self/exe");
    if link.exists() {
        link.into()
    } else {
        std::ffi::OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()).into()
    }
}
