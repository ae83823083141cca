//! The `[sessions]` and `[ssh.NAME]` tables.

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use handler_host::session::{Sessions, SessionsBuilder, Waits};
use handler_host::workspace::AuditLog;
use handler_host::{Ceiling, Error, Host, Limits, Policy};

use crate::settings::{Settings, Size, section};

section! {
    struct SessionSettings {
        /// How many sessions may be alive at once. Set it to 0 to turn sessions off, so that they are `denied`.
        /// Default: 32.
        max: Option<usize>,
        /// How long an idle session is kept. A session is idle while it has no calls, no output, no subscriber to its
        /// events and no working command. Default: 1h.
        idle_timeout: Option<Duration>,
        /// The size limit of one transcript. When a transcript reaches it, the older half is dropped. Default: 2GiB.
        max_transcript: Option<Size>,
        /// The most characters of output in one reply. The middle of longer output is left out. Default: 1000000.
        max_text: Option<usize>,
        /// How long a request that runs code waits for the first output. When this or another wait ends, the request
        /// returns and the code keeps running. Default: 30s.
        run_first_output: Option<Duration>,
        /// How long a request that runs code waits for more output after the last. Default: 15s.
        run_between_outputs: Option<Duration>,
        /// How long a request that runs code waits in total. Default: 240s.
        run_total: Option<Duration>,
        /// How long the `output` action (`handler session output`) waits for the first output. Default: 120s.
        output_first_output: Option<Duration>,
        /// How long the `output` action waits for more output after the last. Default: 60s.
        output_between_outputs: Option<Duration>,
        /// How long the `output` action waits in total. Default: 600s.
        output_total: Option<Duration>,
    }
}

section! {
    struct SshSettings {
        /// An OpenSSH configuration to take the machine's address, user, keys and known hosts from, such as
        /// `~/.ssh/config`. The other settings of this table override it. Default: none is read.
        config: Option<PathBuf>,
        /// The host name or address of the machine. Required without `config`. With it, this is the name to look up
        /// there, and the default is `NAME`.
        host: Option<String>,
        /// The port of its SSH server. Default: 22.
        port: Option<u16>,
        /// The user to log in as. Required without `config`.
        user: Option<String>,
        /// The file of the private key to log in with. The key must be Ed25519 or ECDSA.
        key: Option<PathBuf>,
        /// The name of the environment variable that holds the key's passphrase.
        passphrase_env: Option<String>,
        /// Whether to try the keys of the SSH agent at `SSH_AUTH_SOCK`. Default: true if neither `key` nor
        /// `password_env` is set.
        agent: Option<bool>,
        /// The name of the environment variable that holds the user's password.
        password_env: Option<String>,
        /// The file of known hosts, which must list the machine's host key. Default: `~/.ssh/known_hosts` and
        /// `/etc/ssh/ssh_known_hosts`.
        known_hosts: Option<PathBuf>,
        /// The time between keep-alive messages. If three go unanswered, the connection counts as lost. Default: 15s.
        keepalive: Option<Duration>,
        /// How long connecting and logging in may take. Default: 30s.
        connect_timeout: Option<Duration>,
    }
}

/// Sessions as the settings describe them, with their transcripts in the host's data folder.
pub(crate) fn sessions_builder(settings: &Settings, host: Host) -> Result<SessionsBuilder, Error> {
    let mut policy = host.policy().clone();
    policy.limits = settings.policy(Limits::for_builds())?.limits;
    let builder = local_sessions(settings, host, policy, settings.ceiling());
    settings.sections.ssh.iter().try_fold(builder, |builder, (name, ssh)| ssh.add_to(builder, name))
}

/// Sessions with no SSH target.
pub(crate) fn local_sessions(settings: &Settings, host: Host, policy: Policy, ceiling: Ceiling) -> SessionsBuilder {
    let own = &settings.sections.sessions;
    let waits = |mut waits: Waits, [first, between, total]: [Option<Duration>; 3]| {
        waits.first_output = first.unwrap_or(waits.first_output);
        waits.between_outputs = between.unwrap_or(waits.between_outputs);
        waits.total = total.unwrap_or(waits.total);
        waits
    };
    let audit = AuditLog::new(&host, &policy);
    let builder = Sessions::builder(host)
        .audit(audit)
        .policy(policy)
        .ceiling(ceiling)
        .command_waits(waits(Waits::for_commands(), [own.run_first_output, own.run_between_outputs, own.run_total]))
        .output_waits(waits(
            Waits::for_output(),
            [own.output_first_output, own.output_between_outputs, own.output_total],
        ));
    let builder = own.max.into_iter().fold(builder, SessionsBuilder::max_sessions);
    let builder = own.idle_timeout.into_iter().fold(builder, SessionsBuilder::idle_timeout);
    let builder = own.max_transcript.into_iter().fold(builder, |builder, Size(bytes)| builder.max_transcript(bytes));
    own.max_text.into_iter().fold(builder, SessionsBuilder::max_text)
}

/// For a host that has one client. Every such client has a session 0, and they cannot share a transcript.
pub(crate) fn own_sessions(builder: SessionsBuilder, host: &Host, folder: &str) -> SessionsBuilder {
    let own = format!("{folder}/{}-{}", UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(), std::process::id());
    let transcripts = host.places().data.as_ref().map(|data| data.join(own));
    // A client that starts its host again must not find its remote session replaced by a local one.
    let remote = AuditLog::new(host, host.policy()).folder().map(|records| records.join("remote-sessions"));
    builder.transcripts(transcripts).shared_records(remote)
}

impl SshSettings {
    #[cfg(not(feature = "ssh"))]
    fn add_to(&self, _: SessionsBuilder, name: &str) -> Result<SessionsBuilder, Error> {
        let message = format!("the settings have [ssh.{name}], but this build has no SSH");
        Err(Error::new(handler_host::ErrorKind::Unavailable, message)
            .with_hint("build with the `ssh` feature, as `cargo install --locked --path host/cli` does"))
    }

    #[cfg(feature = "ssh")]
    fn add_to(&self, builder: SessionsBuilder, name: &str) -> Result<SessionsBuilder, Error> {
        use handler_host::Secret;
        use handler_host::session::SshTarget;

        let wrong = |what: &str| crate::exit::invalid(format!("[ssh.{name}] {what}"));
        let secret = |variable: &Option<String>| {
            let read =
                |name: &String| std::env::var(name).map_err(|_| wrong(&format!("names {name}, which is not set")));
            variable.as_ref().map(read).transpose().map(|value| value.map(Secret::new))
        };
        let mut target = match (&self.config, &self.host, &self.user) {
            (Some(file), host, user) => {
                SshTarget::from_config(file, host.as_deref().unwrap_or(name), user.as_deref(), self.port)
                    .map_err(|error| wrong(&error.message))?
            }
            (None, Some(host), Some(user)) => {
                std::env::var_os("SSH_AUTH_SOCK").into_iter().fold(SshTarget::new(host, user), SshTarget::agent)
            }
            _ => return Err(wrong("needs a host and a user, or a config")),
        };
        if let Some(key) = &self.key {
            target = target.key(key, secret(&self.passphrase_env)?);
        } else if self.config.is_some() {
            target = secret(&self.passphrase_env)?.into_iter().fold(target, SshTarget::passphrase);
        }
        if !self.agent.unwrap_or(self.key.is_none() && self.password_env.is_none()) {
            target = target.without_agent();
        }
        let target = secret(&self.password_env)?.into_iter().fold(target, SshTarget::password);
        let target = self.port.into_iter().fold(target, SshTarget::port);
        let target = self.known_hosts.iter().fold(target, SshTarget::known_hosts);
        let target = self.keepalive.into_iter().fold(target, SshTarget::keepalive);
        Ok(builder.ssh_target(name, self.connect_timeout.into_iter().fold(target, SshTarget::connect_timeout)))
    }
}
