//! `--user`: a second `handler` process confines and supervises the script as that user, and we keep the record.
//!
//! We may not be allowed to signal that process, so it takes the end of its stdin as a cancel. Each message is a line
//! of JSON on its stdin or stdout, as sudo passes on no other descriptor.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Write};
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use handler_host::workspace::{Installed, Report, Saved, Workspace};
use handler_host::{
    Error, ErrorKind, Grants, Host, HostBuilder, Limits, LogStream, Policy, Protection, Runtime, SandboxMode,
};
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, Command};

use super::executor::{Job, Output};
use super::handover::Parcel;
use crate::exit::invalid;
use crate::flags::PolicyFlags;
use crate::print;
use crate::settings::{Program, Settings};

/// The hidden command that the second process runs.
const COMMAND: &str = "exec-for-caller";

pub(super) struct OtherUser {
    pub(super) name: String,
    uid: u32,
    gid: u32,
    home: String,
    terms: Terms,
}

/// The caller's policy and settings, as far as they bear on a script.
#[derive(Clone, Serialize, Deserialize)]
struct Terms {
    runtime: Runtime,
    sandbox: SandboxMode,
    require: Option<Vec<Protection>>,
    grants: Grants,
    workspace: Option<PathBuf>,
    env: BTreeMap<String, String>,
    secrets: BTreeMap<String, String>,
    timeout: Duration,
    cpu_time: Option<Duration>,
    memory: u64,
    processes: u32,
    scratch: u64,
    max_source: u64,
    max_log: u64,
    /// By the language's name.
    interpreters: BTreeMap<String, PathBuf>,
    runner: Option<PathBuf>,
    landlock_abi: Option<u32>,
    /// With its credentials, so it is there only for a script that has host grants.
    proxy: Option<String>,
    no_proxy: Option<Vec<handler_host::NetGrant>>,
    proxy_resolves: Option<bool>,
    private: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    /// In base64.
    Stdout(String),
    Stderr(String),
    Ended(Box<Result<Report, Error>>),
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

impl OtherUser {
    pub(super) fn new(name: &str, settings: &Settings, host: &Host, runner: Option<&Path>) -> Result<Self, Error> {
        // Unlike /etc/passwd, this knows the users of a directory service.
        let getent = ["/usr/bin/getent", "/bin/getent"].into_iter().find(|path| Path::new(path).exists());
        let found = std::process::Command::new(getent.unwrap_or("getent")).args(["passwd", "--", name]).output();
        let found = found.map_err(|why| unavailable(format!("cannot look up users with getent: {why}")))?;
        let entry = String::from_utf8_lossy(&found.stdout);
        let parse = || match entry.trim_end().split(':').collect::<Vec<_>>()[..] {
            [name, _, uid, gid, _, home, _] => Some((name, uid.parse().ok()?, gid.parse().ok()?, home)),
            _ => None,
        };
        let (name, uid, gid, home) = parse().ok_or_else(|| invalid(format!("there is no user named {name:?}")))?;
        if [0, rustix::process::getuid().as_raw(), rustix::process::geteuid().as_raw()].contains(&uid) {
            let who = if uid == 0 { "root" } else { "you" };
            return Err(Error::new(ErrorKind::Denied, format!("--user {name} would run the script as {who}"))
                .with_hint("name a user with no rights of its own, such as nobody"));
        }
        Ok(Self { name: name.into(), uid, gid, home: home.into(), terms: Terms::of(settings, host, runner) })
    }

    fn command(&self) -> io::Result<Command> {
        let mut command;
        if rustix::process::geteuid().is_root() {
            // This name works even if the user cannot enter the folder that we are installed in.
            command = Command::new("/proc/self/exe");
            command.arg0("handler").uid(self.uid).gid(self.gid).env_clear();
            command.envs([("HOME", &self.home), ("USER", &self.name), ("LOGNAME", &self.name)]);
            command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        } else {
            // Not by PATH, which may lead into the workspace.
            let sudo = ["/usr/bin/sudo", "/usr/local/bin/sudo", "/run/wrappers/bin/sudo"].map(Path::new);
            let sudo = sudo.into_iter().find(|path| path.exists());
            command = Command::new(sudo.ok_or_else(|| io::Error::other("sudo is not installed"))?);
            command.args(["-n", "-H", "-u", &self.name, "--"]).arg(std::env::current_exe()?);
        }
        command.arg(COMMAND).current_dir("/").process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(command)
    }

    pub(super) async fn run(&self, job: Job, saved: &mut Saved, output: &Output) -> Result<Report, Error> {
        // The registries' settings and passwords are ours, and stay with us.
        let cancelled = || Error::new(ErrorKind::Cancelled, "the script was cancelled");
        let sets = tokio::select! {
            sets = saved.install() => sets?,
            () = output.stopped() => return Err(cancelled()),
        };
        let parcels: Vec<_> = sets.into_iter().map(Parcel::list).collect::<Result<_, _>>().map_err(not_handed_over)?;
        let failed = |why: &dyn std::fmt::Display| {
            unavailable(format!("cannot run the script as {}: {why}", self.name))
                .with_hint(format!("run as root, or let sudo run `handler {COMMAND}` as that user without a password"))
        };
        let order = serde_json::to_string(&(&self.terms, &job, &parcels)).map_err(|why| failed(&why))?;
        let mut child = self.command().and_then(|mut command| command.spawn()).map_err(|why| failed(&why))?;
        let (Some(mut orders), Some(replies)) = (child.stdin.take(), child.stdout.take()) else {
            return Err(failed(&"it has no pipes"));
        };
        let hold_open = async move {
            tokio::select! {
                () = async {
                    // The other process waits for the packages until the pipe closes.
                    if send_order(&mut orders, order, &parcels).await.is_ok() {
                        let _ = send_input(&mut orders, job.passes_stdin).await;
                        std::future::pending::<()>().await;
                    }
                } => {}
                () = output.stopped() => {}
            }
            drop(orders);
            std::future::pending().await
        };
        let listen = async {
            let mut lines = BufReader::new(replies).lines();
            loop {
                let (stream, text) = match serde_json::from_str(&lines.next_line().await.ok()??).ok()? {
                    Reply::Stdout(text) => (LogStream::Stdout, text),
                    Reply::Stderr(text) => (LogStream::Stderr, text),
                    Reply::Ended(result) => return Some(*result),
                };
                let bytes = BASE64_STANDARD.decode(text).ok()?;
                tokio::select! { biased; () = output.stopped() => {}, () = output.write(stream, bytes) => {} }
            }
        };
        let result = tokio::select! { result = listen => result, never = hold_open => never };
        let ended = child.wait_with_output().await.map_err(|why| failed(&why))?;
        // What the other process makes of an order that was cut short is not the cause.
        if output.is_stopped() && !matches!(result, Some(Ok(_))) {
            return Err(cancelled());
        }
        result.unwrap_or_else(|| match String::from_utf8_lossy(&ended.stderr).trim() {
            "" => Err(failed(&ended.status)),
            said => Err(failed(&said)),
        })
    }
}

fn not_handed_over(why: io::Error) -> Error {
    unavailable(format!("cannot copy the packages for the other user: {why}"))
}

async fn send_order(orders: &mut ChildStdin, order: String, parcels: &[Parcel]) -> io::Result<()> {
    orders.write_all(format!("{order}\n").as_bytes()).await?;
    for parcel in parcels {
        parcel.send(orders).await?;
    }
    Ok(())
}

/// The script's input in lines of base64, then an empty line.
async fn send_input(orders: &mut ChildStdin, passes_stdin: bool) -> io::Result<()> {
    let (mut stdin, mut buffer) = (tokio::io::stdin(), vec![0; 1 << 15]);
    while passes_stdin && let Ok(length @ 1..) = stdin.read(&mut buffer).await {
        orders.write_all(format!("{}\n", BASE64_STANDARD.encode(&buffer[..length])).as_bytes()).await?;
    }
    orders.write_all(b"\n").await
}

impl Terms {
    fn of(settings: &Settings, host: &Host, runner: Option<&Path>) -> Self {
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.into());
        let program = |path: &Path| if path.components().count() > 1 { absolute(path) } else { path.into() };
        let (policy, mut grants) = (host.policy(), host.policy().grants.clone());
        grants.read.iter_mut().chain(&mut grants.write).for_each(|path| *path = absolute(path));

        let is_personal = |name: &str, value: &str| {
            let is_login = name.ends_with("_HEADERS") || (name.ends_with("_ENDPOINT") && value.contains('@'));
            ["HOME", "USER", "LOGNAME", "TMPDIR"].contains(&name)
                || name.starts_with("XDG_")
                || name.starts_with("HANDLER_")
                || (name.starts_with("OTEL_") && is_login)
        };
        let proxy = settings.host.proxy.as_ref();
        let inherited = std::env::vars_os().filter(|_| policy.inherit_env);
        let inherited = inherited.filter(|(_, value)| !proxy.is_some_and(|proxy| proxy.is_revealed_by(value)));
        let inherited =
            inherited.filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let places =
            [host.places().clone(), settings.places()].map(|places| [places.config, places.cache, places.data]);
        let mut interpreters = BTreeMap::new();
        for own in settings.host.clone().by_language() {
            if let Some(Program(path)) = own.interpreter {
                interpreters.insert(own.language.as_str().into(), program(path));
            }
        }
        Self {
            runtime: policy.runtime,
            sandbox: policy.sandbox,
            require: policy.require.clone(),
            grants,
            workspace: policy.workspace.as_deref().map(absolute),
            env: inherited.filter(|(name, value)| !is_personal(name, value)).chain(policy.env.clone()).collect(),
            secrets: policy.secrets.iter().map(|(name, value)| (name.clone(), value.expose().into())).collect(),
            timeout: policy.limits.timeout,
            cpu_time: policy.limits.cpu_time,
            memory: policy.limits.memory,
            processes: policy.limits.processes,
            scratch: policy.limits.scratch,
            max_source: policy.limits.max_source,
            max_log: policy.limits.max_log,
            interpreters,
            runner: runner.map(program),
            landlock_abi: settings.host.landlock_abi,
            proxy: proxy.filter(|_| !policy.grants.net.is_empty()).map(handler_host::Proxy::expose),
            no_proxy: settings.host.no_proxy.clone(),
            proxy_resolves: settings.host.proxy_resolves,
            private: places.into_iter().flatten().flatten().chain(settings.config().map(absolute)).collect(),
        }
    }

    fn policy(&self) -> Policy {
        let mut policy = Policy::default().with_runtime(self.runtime).with_sandbox(self.sandbox);
        (policy.require, policy.grants) = (self.require.clone(), self.grants.clone());
        (policy.workspace, policy.env) = (self.workspace.clone(), self.env.clone());
        policy.limits.cpu_time = self.cpu_time;
        let Limits { timeout, memory, processes, scratch, max_source, max_log, .. } = &mut policy.limits;
        (*timeout, *memory, *processes) = (self.timeout, self.memory, self.processes);
        (*scratch, *max_source, *max_log) = (self.scratch, self.max_source, self.max_log);
        self.secrets.iter().fold(policy, |policy, (name, value)| policy.with_secret(name, value))
    }

    /// That user's own settings can still refuse execution.
    fn host(&self, parcels: &[Parcel]) -> Result<Host, Error> {
        let mut settings = Settings::load(&PolicyFlags::default())?;
        for own in settings.host.by_language() {
            // That user's PATH may lead to an interpreter that the packages do not fit.
            let fitted = parcels.iter().find(|parcel| parcel.is_for(own.language)).map(|parcel| &parcel.interpreter);
            if let Some(path) = self.interpreters.get(own.language.as_str()).or(fitted) {
                *own.interpreter = Some(Program(path.clone()));
            }
        }
        if let Some(proxy) = &self.proxy {
            settings.host.proxy = Some(proxy.parse()?);
            (settings.host.no_proxy, settings.host.proxy_resolves) = (self.no_proxy.clone(), self.proxy_resolves);
        }
        let builder = settings.host_builder(self.policy()).spares(0);
        let builder = self.private.iter().fold(builder, HostBuilder::private_path);
        Ok(self.landlock_abi.into_iter().fold(builder, HostBuilder::max_landlock_abi).build())
    }
}

/// The second process.
pub(crate) fn main() -> Result<ExitCode, Error> {
    let mut order = String::new();
    let order =
        io::stdin().read_line(&mut order).and_then(|_| Ok(serde_json::from_str::<(Terms, Job, Vec<Parcel>)>(&order)?));
    let (terms, job, parcels) = order.map_err(|why| invalid(format!("this command is internal to --user: {why}")))?;
    let mut result = crate::commands::block_on(async {
        let host = terms.host(&parcels)?;
        let (_copies, sets) = receive(&parcels).map_err(not_handed_over)?;
        let result = serve(&host, &terms, &job, sets).await;
        host.shutdown().await;
        result
    });
    // Only a hint's text crosses to the caller.
    let words = if job.by_model { crate::hints::for_model } else { crate::hints::for_person };
    match &mut result {
        Ok(report) => report.word_hints(words),
        Err(error) => error.word_hint(words),
    }
    Ok(write_reply(&Reply::Ended(Box::new(result))).map_or_else(print::lost_output, |()| ExitCode::SUCCESS))
}

/// The packages last as long as the folder that this gives.
fn receive(parcels: &[Parcel]) -> io::Result<(Option<tempfile::TempDir>, Vec<Installed>)> {
    if parcels.is_empty() {
        return Ok((None, Vec::new()));
    }
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("handler-packages-").permissions(private).tempdir()?;
    let sets = parcels.iter().map(|parcel| parcel.receive(io::stdin().lock(), folder.path()));
    let sets = sets.collect::<io::Result<_>>()?;
    Ok((Some(folder), sets))
}

async fn serve(host: &Host, terms: &Terms, job: &Job, sets: Vec<Installed>) -> Result<Report, Error> {
    let (input, mut feed) = io::pipe().map_err(|why| unavailable(format!("cannot make a pipe: {why}")))?;
    std::thread::spawn(move || {
        let lines = io::stdin().lock().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        lines.map_while(|line| BASE64_STANDARD.decode(line).ok()).try_for_each(|bytes| feed.write_all(&bytes))
    });
    // With no events asked for, this returns at the hang-up alone, even while input is waiting to be read.
    let caller_gone = tokio::task::spawn_blocking(|| {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&io::stdin(), PollFlags::empty())], None))
    });
    let script = job.script(terms.runner.as_deref()).stdin(input).installed(sets);
    let mut running = Workspace::unaudited(host, terms.policy())?.save(script).await?.start();
    let relay = async {
        while let Some(chunk) = running.next_log().await {
            let text = BASE64_STANDARD.encode(&chunk.bytes);
            let reply = if chunk.stream == LogStream::Stdout { Reply::Stdout(text) } else { Reply::Stderr(text) };
            let _ = tokio::task::spawn_blocking(move || write_reply(&reply)).await;
        }
    };
    tokio::select! {
        () = relay => {}
        _ = caller_gone => running.cancel(),
    }
    running.report().await
}

/// Whole lines only, even if a cancel leaves an earlier write unfinished on another thread.
fn write_reply(reply: &Reply) -> io::Result<()> {
    let _turn = io::stdout().lock();
    print::json(reply)
}
