//! Sets up [`Sessions`].

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Sessions;
use crate::workspace::AuditLog;
use crate::{Ceiling, Error, Host, Limits, Policy, lock};

/// How long a call waits for a command. When one of these runs out, the call returns and the command goes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waits {
    /// For the first output.
    pub first_output: Duration,
    /// From one output to the next.
    pub between_outputs: Duration,
    /// In all.
    pub total: Duration,
}

impl Waits {
    /// The defaults for running code: 30, 15 and 240 seconds.
    pub fn for_commands() -> Self {
        Self::seconds(30, 15, 240)
    }

    /// The defaults for [`Exec::output`](super::Exec::output): 120, 60 and 600 seconds.
    pub fn for_output() -> Self {
        Self::seconds(120, 60, 600)
    }

    fn seconds(first_output: u64, between_outputs: u64, total: u64) -> Self {
        let [first_output, between_outputs, total] = [first_output, between_outputs, total].map(Duration::from_secs);
        Self { first_output, between_outputs, total }
    }
}

#[derive(Clone)]
pub(super) struct Config {
    pub(super) host: Host,
    /// What callers may ask for. None for the operator.
    pub(super) ceiling: Option<Ceiling>,
    pub(super) policy: Policy,
    pub(super) transcripts: Option<PathBuf>,
    pub(super) shared_records: Option<PathBuf>,
    pub(super) audit: Option<AuditLog>,
    pub(super) max_sessions: usize,
    pub(super) idle_timeout: Duration,
    pub(super) max_transcript: u64,
    pub(super) max_text: usize,
    pub(super) command_waits: Waits,
    pub(super) output_waits: Waits,
    #[cfg(feature = "ssh")]
    pub(super) targets: std::collections::BTreeMap<String, super::SshTarget>,
}

impl Config {
    /// A sandbox may outlive the settings that let it start.
    pub(super) fn check_caller(&self) -> Result<(), Error> {
        self.host.check_execution()?;
        self.ceiling.as_ref().map_or(Ok(()), Ceiling::check_sessions)
    }

    pub(super) fn check_length(&self, code: &str) -> Result<(), Error> {
        let limit = self.policy.limits.max_source;
        if code.len() as u64 > limit {
            return Err(Error::invalid_request(format!("the code is longer than {}", crate::error::size(limit))));
        }
        Ok(())
    }
}

/// The settings as they are now. Clones share them.
#[derive(Clone)]
pub(super) struct Settings(Arc<Mutex<Arc<Config>>>);

impl Settings {
    pub(super) fn new(config: Config) -> Self {
        Self(Arc::new(Mutex::new(Arc::new(config))))
    }

    pub(super) fn get(&self) -> Arc<Config> {
        lock(&self.0).clone()
    }

    pub(super) fn set(&self, config: Arc<Config>) {
        *lock(&self.0) = config;
    }
}

/// Builds [`Sessions`]. Nothing is started until the first call.
#[derive(Clone)]
#[must_use]
pub struct SessionsBuilder(Config);

impl SessionsBuilder {
    pub(super) fn new(host: Host) -> Self {
        let mut policy = host.policy().clone();
        let (for_calls, for_builds) = (Limits::default(), Limits::for_builds());
        if policy.limits.memory == for_calls.memory {
            policy.limits.memory = for_builds.memory;
        }
        if policy.limits.processes == for_calls.processes {
            policy.limits.processes = for_builds.processes;
        }
        Self(Config {
            transcripts: host.places().data.as_ref().map(|data| data.join("sessions")),
            host,
            ceiling: None,
            policy,
            shared_records: None,
            audit: None,
            max_sessions: 32,
            idle_timeout: Duration::from_secs(3600),
            max_transcript: 2 << 30,
            max_text: 1_000_000,
            command_waits: Waits::for_commands(),
            output_waits: Waits::for_output(),
            #[cfg(feature = "ssh")]
            targets: std::collections::BTreeMap::new(),
        })
    }

    /// Sets the policy of local sessions. Its time limit does not apply to them. The default is the host's policy,
    /// with the memory and processes of [`Limits::for_builds`] where it leaves those at their defaults.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.0.policy = policy;
        self
    }

    /// Holds sessions to a caller's ceiling. One that forbids the process runtime makes them `denied`.
    pub fn ceiling(mut self, ceiling: Ceiling) -> Self {
        self.0.ceiling = Some(ceiling);
        self
    }

    /// Sets the folder of transcripts, or keeps none. The default is `sessions` in the host's data folder. Name any
    /// other to [`HostBuilder::private_path`](crate::HostBuilder::private_path), so that no grant exposes it.
    ///
    /// Each session's SSH target and ending are kept there too. With no folder, later `Sessions` know neither.
    pub fn transcripts(mut self, folder: Option<PathBuf>) -> Self {
        self.0.transcripts = folder;
        self
    }

    /// Sets a folder in which hosts that each have their own transcripts keep the names of their remote sessions.
    /// A command for such a name that names no target is then refused, and does not run on this machine.
    pub fn shared_records(mut self, folder: Option<PathBuf>) -> Self {
        self.0.shared_records = folder;
        self
    }

    /// Records every command in this log. If that fails, the command still runs, and the status has an `audit_error`;
    /// [`Exec::audit`](super::Exec::audit) refuses it instead. By default nothing is recorded.
    pub fn audit(mut self, log: AuditLog) -> Self {
        self.0.audit = Some(log);
        self
    }

    /// Sets how many sessions and sandboxes may be alive at once; one more is `overloaded`. With 0 they are `denied`. The
    /// default is 32.
    pub fn max_sessions(mut self, sessions: usize) -> Self {
        self.0.max_sessions = sessions;
        self
    }

    /// Sets how long a session lives with no call, output or subscriber. A command that is at work keeps it alive;
    /// one that waits for input does not. The default is an hour.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.0.idle_timeout = timeout;
        self
    }

    /// Sets the size of one transcript, in bytes, at which its older half is dropped. The default is 2 GiB, and the
    /// least is 4 KiB.
    pub fn max_transcript(mut self, bytes: u64) -> Self {
        self.0.max_transcript = bytes.max(4096);
        self
    }

    /// Sets how many characters a reply holds; more are cut from the middle. The default is 1,000,000, and the least
    /// is 200.
    pub fn max_text(mut self, characters: usize) -> Self {
        self.0.max_text = characters.clamp(200, usize::MAX / 16);
        self
    }

    /// Sets how long running code waits. The default is [`Waits::for_commands`].
    pub fn command_waits(mut self, waits: Waits) -> Self {
        self.0.command_waits = waits;
        self
    }

    /// Sets how long reading output waits. The default is [`Waits::for_output`].
    pub fn output_waits(mut self, waits: Waits) -> Self {
        self.0.output_waits = waits;
        self
    }

    /// Lets sessions run on another machine, which callers choose by `name`.
    #[cfg(feature = "ssh")]
    pub fn ssh_target(mut self, name: impl Into<String>, target: super::SshTarget) -> Self {
        self.0.targets.insert(name.into(), target);
        self
    }

    /// The sessions.
    pub fn build(self) -> Sessions {
        Sessions::new(self.0)
    }
}
