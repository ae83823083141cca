//! Sessions on other machines.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::time::Duration;

use handler_host::session::{SessionsBuilder, SshTarget};
use handler_host::{Error, Secret};

traits! {
    SshTarget: [Debug + Clone];
}

functions! {
    SessionsBuilder::ssh_target(
        builder: SessionsBuilder,
        name: impl Into<String>,
        target: SshTarget
    ) -> SessionsBuilder;

    SshTarget::new(host: impl Into<String>, user: impl Into<String>) -> SshTarget;
    SshTarget::port(target: SshTarget, port: u16) -> SshTarget;
    SshTarget::key(target: SshTarget, file: impl Into<PathBuf>, passphrase: Option<Secret>) -> SshTarget;
    SshTarget::agent(target: SshTarget, socket: impl Into<PathBuf>) -> SshTarget;
    SshTarget::password(target: SshTarget, password: Secret) -> SshTarget;
    SshTarget::known_hosts(target: SshTarget, file: impl Into<PathBuf>) -> SshTarget;
    SshTarget::keepalive(target: SshTarget, interval: Duration) -> SshTarget;
    SshTarget::connect_timeout(target: SshTarget, timeout: Duration) -> SshTarget;
    SshTarget::from_config(file: &Path, host: &str, user: Option<&str>, port: Option<u16>) -> Result<SshTarget, Error>;
    SshTarget::passphrase(target: SshTarget, passphrase: Secret) -> SshTarget;
    SshTarget::without_agent(target: SshTarget) -> SshTarget;
}
