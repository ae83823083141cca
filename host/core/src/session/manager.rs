//! The table of sessions.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::builder::{Config, Settings};
use super::calls::Action;
use super::record::{Record, Records};
use super::run::{Mirror, Run};
use super::transcript::{MAX_LINE, SILENT, Transcript};
use super::{
    Exec, ExecState, Input, Lines, Reply, Sandbox, SandboxOptions, SessionsBuilder, Start, State, Status, Subscription,
};
use crate::output::mask::Masker;
use crate::{Ceiling, Error, Host, Policy, lock};

/// How many ended sessions are remembered, and how many of those keep their unread output.
const MAX_ENDED: usize = 1024;
const MAX_ENDED_WITH_OUTPUT: usize = 32;

/// Named sessions and their transcripts. Clones share them, and dropping the last clone stops them in the background.
///
/// A name has 1 to 64 letters, digits, `.`, `_` and `-`, and does not start with `.`.
#[derive(Clone)]
pub struct Sessions(Arc<Table>);

struct Table {
    settings: Settings,
    /// One token for each sandbox that is no session's.
    sandboxes: TaskTracker,
    runs: Mutex<BTreeMap<String, Arc<Run>>>,
    transcripts: tokio::sync::Mutex<HashMap<String, Weak<Transcript>>>,
    records: Records,
    stopping: CancellationToken,
    closed: CancellationToken,
}

impl Drop for Table {
    fn drop(&mut self) {
        self.stopping.cancel();
        self.closed.cancel();
    }
}

impl Sessions {
    /// Starts from the default settings.
    pub fn builder(host: Host) -> SessionsBuilder {
        SessionsBuilder::new(host)
    }

    pub(super) fn new(config: Config) -> Self {
        Self(Arc::new(Table {
            records: Records::new(config.transcripts.clone(), config.shared_records.clone()),
            settings: Settings::new(config),
            sandboxes: TaskTracker::new(),
            runs: Mutex::default(),
            transcripts: tokio::sync::Mutex::default(),
            stopping: CancellationToken::new(),
            closed: CancellationToken::new(),
        }))
    }

    /// Starts a session, and leaves one that is running or has finished alone, so that a retry never runs a command
    /// twice. It replaces one that was stopped or never started, or whose command or SSH target differs, and with
    /// `force` any.
    pub async fn start(&self, name: &str, start: Start) -> Result<Status, Error> {
        if let Some(command) = &start.command {
            self.check_code(command)?;
        }
        let wanted = start.clone();
        let keep = |run: &Run| {
            let state = run.state();
            let same = run.command == wanted.command && run.ssh == wanted.ssh;
            same && !wanted.force && !state.stopped && state.failure.is_none()
        };
        let run = self.find_or_launch(name, start, keep).await?;
        if let Some(mirror_name) = wanted.mirror {
            let transcript = self.transcript(&mirror_name).await?;
            let mut state = run.state();
            if state.life != State::Done && state.mirror.as_ref().is_none_or(|mirror| mirror.name != mirror_name) {
                state.mirror.iter_mut().for_each(Mirror::end_line);
                state.mirror = Some(Mirror::new(mirror_name, transcript));
            }
        }
        run.state().last_call = std::time::Instant::now();
        run.started().await?;
        Ok(run.status())
    }

    /// Runs code, reads output or resets. Code and a reset start the session if they need to, on the machine that it
    /// last ran on, even if that was under an earlier host.
    ///
    /// If the shell has gone and no call has said so yet, the code does not run and the reply is `ended`: it was
    /// meant for that shell's folder and variables. Dropping the future stops nothing that has started; a command
    /// that has not is withdrawn, and if it is on its way over SSH, the connection is dropped.
    pub async fn exec(&self, name: &str, exec: Exec) -> Result<Reply, Error> {
        check_name(name)?;
        let known = self.find(name);
        match (&exec.action, known) {
            (Action::Reset, known) => {
                let again = self.start_again(name, known.as_deref(), &exec).await?;
                self.find_or_launch(name, again, |_| false).await?.started().await?;
                Ok(Reply { exit_code: Some(0), ..Reply::empty(ExecState::Done) })
            }
            (Action::Output, Some(run)) => {
                check_machine(&run, &exec)?;
                run.read_output(&exec).await
            }
            (Action::Output, None) => self.past_ending(name).await,
            (Action::Run(interpreter, code), _) => {
                self.check_code(code)?;
                let run = self.for_code(name, &exec).await?;
                check_machine(&run, &exec)?;
                run.run_code(*interpreter, code, &exec).await
            }
        }
    }

    /// The SSH target on which a command would start a session that only an earlier host has run. It is nothing for a
    /// session in [`Self::list`], and for one that would be local.
    pub async fn stored_target(&self, name: &str) -> Result<Option<String>, Error> {
        check_name(name)?;
        if self.find(name).is_some() {
            return Ok(None);
        }
        Ok(self.0.records.load(name).await?.filter(|record| !record.is_shared).and_then(|record| record.ssh))
    }

    /// Sends input, and gives nothing if there is no such session.
    ///
    /// Input that has a number is applied in the order of the numbers, which start at 1 in each new shell. A repeated
    /// number is dropped, and one more than 256 ahead of its turn is `overloaded`.
    pub fn input(&self, name: &str, input: Input, number: Option<u64>) -> Result<Option<Status>, Error> {
        check_name(name)?;
        if matches!(input, Input::Data(_)) {
            self.config().check_caller()?;
        }
        self.find(name).map(|run| run.input(input, number).map(|()| run.status())).transpose()
    }

    /// The status of a session that is alive or has ended. Once this has shown its end, the next command starts a new
    /// shell without an `ended` reply; [`Self::list`] has no such effect.
    pub fn status(&self, name: &str) -> Option<Status> {
        self.find(name).map(|run| run.status())
    }

    /// Every session, by name. The latest 1,024 that have ended are among them.
    pub fn list(&self) -> Vec<Status> {
        lock(&self.0.runs).values().map(|run| run.describe(&run.state())).collect()
    }

    /// Sends TERM to all of a session's processes, and KILL to those that are left within 5 seconds, and waits.
    pub async fn stop(&self, name: &str) -> Option<Status> {
        let run = self.find(name)?;
        run.ask_to_stop("it was stopped").stopped = true;
        run.ended().await;
        Some(run.status())
    }

    /// Up to `limit` non-blank lines of a transcript, from line `offset`; a negative one counts from the end. Gives
    /// nothing if there is no such session or transcript.
    pub async fn lines(&self, name: &str, offset: i64, limit: usize) -> Result<Option<Lines>, Error> {
        let mut found = self.transcript(name).await?.lines(offset, limit).await?;
        let masker = Masker::new(&self.config().policy);
        if let (Some(found), false) = (&mut found, masker.is_empty()) {
            found.lines.iter_mut().for_each(|line| *line = masker.mask(line));
        }
        let mirrored = |status: &Status| status.name == name || status.mirror.as_deref() == Some(name);
        Ok(found.or_else(|| self.list().iter().any(mirrored).then(Lines::default)))
    }

    /// Adds lines, of at most 1 MiB in all, to a transcript. Subscribers and replies do not get them.
    pub async fn append(&self, name: &str, text: &str) -> Result<(), Error> {
        if text.len() >= MAX_LINE {
            return Err(Error::invalid_request("a record holds less than 1 MiB"));
        }
        let text = Masker::new(&self.config().policy).mask(&text.replace(char::from(SILENT), ""));
        self.transcript(name).await?.append_silently(&text).await
    }

    /// Empties a transcript. Its session goes on.
    pub async fn clear(&self, name: &str) -> Result<(), Error> {
        self.transcript(name).await?.clear().await
    }

    /// Follows a session or a mirror, which need not exist yet: from now, or from after the event with this id. With 0
    /// that is the start of its transcript.
    pub async fn subscribe(&self, name: &str, after: Option<u64>) -> Result<Subscription, Error> {
        let transcript = self.transcript(name).await?;
        let status = self.find(name).map(|run| run.describe(&run.state()));
        Ok(Subscription::new(transcript, Masker::new(&self.config().policy), self.0.closed.clone(), after, status))
    }

    /// Stops every session and sandbox, refuses new ones, and ends the subscriptions.
    pub async fn shutdown(&self) {
        let runs: Vec<_> = {
            let runs = lock(&self.0.runs);
            runs.values().for_each(|run| drop(run.ask_to_stop("the host shut down")));
            self.0.stopping.cancel();
            runs.values().cloned().collect()
        };
        for run in runs {
            run.ended().await;
        }
        self.0.sandboxes.close();
        self.0.sandboxes.wait().await;
        self.0.closed.cancel();
    }

    /// Takes on the settings of `other`, which has the same folders. Shells that are alive keep their sandboxes.
    pub fn reconfigure(&self, other: &Self) {
        self.0.settings.set(other.config());
    }

    /// The policy of local sessions, and by default of sandboxes.
    pub fn policy(&self) -> Policy {
        self.config().policy.clone()
    }

    /// Starts a sandbox that has no shell, name or transcript. It counts against the limit on sessions.
    pub async fn sandbox(&self, options: SandboxOptions) -> Result<Sandbox, Error> {
        let place = {
            let runs = lock(&self.0.runs);
            self.admit(&runs, None)?;
            self.0.sandboxes.token()
        };
        Sandbox::start(self.0.settings.clone(), options, self.0.stopping.child_token(), place).await
    }

    /// Fails if there is no room for one more, in place of the session that is `replaced`.
    fn admit(&self, runs: &BTreeMap<String, Arc<Run>>, replaced: Option<&str>) -> Result<(), Error> {
        if self.0.stopping.is_cancelled() {
            return Err(Error::unavailable("the host is shutting down"));
        }
        let is_live = |run: &&Arc<Run>| Some(&*run.name) != replaced && run.state().life != State::Done;
        self.admit_beside(runs.values().filter(is_live).count() + self.0.sandboxes.len())
    }

    fn admit_beside(&self, live: usize) -> Result<(), Error> {
        let Config { host: Host(shared, scope), ceiling, max_sessions, .. } = &*self.config();
        shared.admission.admit_session(scope.tenant.as_ref(), ceiling.as_ref(), live, *max_sessions)
    }

    pub(super) fn config(&self) -> Arc<Config> {
        self.0.settings.get()
    }

    /// The session in which code for this name runs, started if need be.
    pub(super) async fn for_code(&self, name: &str, exec: &Exec) -> Result<Arc<Run>, Error> {
        let keep = |run: &Run| {
            let state = run.state();
            let moves = exec.ssh.is_some() && exec.ssh != run.ssh;
            let expected = state.told || state.failure.is_some() || run.command.is_some() || moves;
            !(state.stopped || state.life == State::Done && expected)
        };
        match self.find(name) {
            Some(run) if keep(&run) => Ok(run),
            known => {
                let again = self.start_again(name, known.as_deref(), exec).await?;
                self.find_or_launch(name, again, keep).await
            }
        }
    }

    pub(super) fn find(&self, name: &str) -> Option<Arc<Run>> {
        lock(&self.0.runs).get(name).cloned()
    }

    /// How to start a new shell for this call.
    async fn start_again(&self, name: &str, known: Option<&Run>, exec: &Exec) -> Result<Start, Error> {
        let mirror = known.and_then(|run| run.state().mirror.as_ref().map(|mirror| mirror.name.clone()));
        let ssh = match (&exec.ssh, known) {
            (Some(target), _) => Some(target.clone()),
            (None, Some(run)) => run.ssh.clone(),
            (None, None) => self.past_target(name).await?,
        };
        Ok(Start { ssh, mirror, ..Start::default() })
    }

    async fn past_target(&self, name: &str) -> Result<Option<String>, Error> {
        let Some(Record { ssh: Some(target), is_shared, .. }) = self.0.records.load(name).await? else {
            return Ok(None);
        };
        let ran = format!("session {name} last ran on the SSH target {target:?}");
        if !is_shared {
            let gone = |_| {
                Error::invalid_request(format!("{ran}, which is no longer configured"))
                    .with_hint("start the session again and say where, or use another name")
            };
            return self.check_target(&target).map_err(gone).map(|()| Some(target));
        }
        // It may have been another client's, so that neither machine is a safe guess.
        Err(Error::invalid_request(format!("{ran}, under another host, so nothing was run")).with_hint(
            "name that target with `ssh` to work there, or use another session name to work on this machine",
        ))
    }

    /// The reply to `output` for a session that is not in the table.
    async fn past_ending(&self, name: &str) -> Result<Reply, Error> {
        if let Some(record) = self.0.records.load(name).await? {
            return Ok(record.reply());
        }
        // A full disk, or a release that kept no records, leaves a transcript alone.
        let is_mirror = self.list().iter().any(|status| status.mirror.as_deref() == Some(name));
        if !is_mirror && self.transcript(name).await?.end() > 0 {
            let reason = Some("nothing but its transcript is left".to_owned());
            return Ok(Reply { reason, ..Reply::empty(ExecState::Ended) });
        }
        Err(Error::invalid_request(format!("there is no session named {name:?}")).with_type("NotFound"))
    }

    fn check_code(&self, code: &str) -> Result<(), Error> {
        let config = self.config();
        config.check_caller()?;
        config.check_length(code)?;
        if code.contains('\0') {
            return Err(Error::invalid_request("the code holds a NUL character, which a shell cannot carry"));
        }
        Ok(())
    }

    fn check_target(&self, name: &str) -> Result<(), Error> {
        #[cfg(feature = "ssh")]
        return match self.config().targets.keys().map(String::as_str).collect::<Vec<_>>() {
            known if known.contains(&name) => Ok(()),
            known if known.is_empty() => {
                Err(Error::invalid_request(format!("no SSH target is configured as {name:?}")))
            }
            known => Err(Error::invalid_request(format!("no SSH target is configured as {name:?}"))
                .with_hint(format!("the targets are {}", known.join(", ")))),
        };
        #[cfg(not(feature = "ssh"))]
        Err(Error::not_built(format!("cannot reach {name:?}: this build has no SSH"), "ssh"))
    }

    async fn transcript(&self, name: &str) -> Result<Arc<Transcript>, Error> {
        check_name(name)?;
        let config = self.config();
        config.ceiling.as_ref().map_or(Ok(()), Ceiling::check_sessions)?;
        let mut open = self.0.transcripts.lock().await;
        if let Some(transcript) = open.get(name).and_then(Weak::upgrade) {
            return Ok(transcript);
        }
        let Config { transcripts, max_transcript, .. } = &*config;
        let transcript =
            Transcript::open(transcripts.as_ref().map(|folder| folder.join(name)), *max_transcript).await?;
        open.retain(|_, transcript| transcript.strong_count() > 0);
        open.insert(name.to_owned(), Arc::downgrade(&transcript));
        Ok(transcript)
    }

    /// The run of this name if `keep` wants it, or else a new one in its place.
    async fn find_or_launch(&self, name: &str, start: Start, keep: impl Fn(&Run) -> bool) -> Result<Arc<Run>, Error> {
        // A caller who may have no session at all is refused before a transcript is opened.
        self.admit_beside(0)?;
        start.ssh.as_deref().map_or(Ok(()), |target| self.check_target(target))?;
        let transcript = self.transcript(name).await?;
        let mirror = match &start.mirror {
            Some(mirror) if mirror == name => {
                return Err(Error::invalid_request("a session cannot mirror into itself"));
            }
            Some(mirror) => Some(Mirror::new(mirror.clone(), self.transcript(mirror).await?)),
            None => None,
        };

        let mut runs = lock(&self.0.runs);
        let replaced = runs.get(name).cloned();
        if let Some(run) = replaced.as_ref().filter(|run| keep(run)) {
            return Ok(run.clone());
        }
        self.admit(&runs, Some(name))?;
        let last_version = replaced.as_ref().map_or(transcript.last_version(), |run| {
            let state = run.ask_to_stop("it was replaced");
            state.version + u64::from(state.life != State::Done)
        });
        let stop = self.0.stopping.child_token();
        let (run, orders) =
            Run::new(name, start, self.0.settings.clone(), stop, last_version + 1, (transcript, mirror));
        // Whoever has stopped a session knows that its variables are gone.
        if let Some(old) = replaced.as_ref().map(|old| old.state()).filter(|old| !old.stopped) {
            run.state().lost_cells = old.languages_with_state();
        }
        runs.insert(name.to_owned(), run.clone());
        forget_oldest(&mut runs);
        tokio::spawn(super::drive::drive(run.clone(), orders, replaced, self.0.records.clone()));
        Ok(run)
    }
}

fn check_machine(run: &Run, exec: &Exec) -> Result<(), Error> {
    let Some(wanted) = exec.ssh.as_ref().filter(|_| exec.ssh != run.ssh) else { return Ok(()) };
    let actual = run.ssh.as_ref().map_or_else(|| "this machine".to_owned(), |name| format!("the SSH target {name:?}"));
    Err(Error::invalid_request(format!("session {} is on {actual}, not on {wanted:?}", run.name))
        .with_hint("use another session, or move this one with a reset that names the target"))
}

fn forget_oldest(runs: &mut BTreeMap<String, Arc<Run>>) {
    let mut ended: Vec<_> = runs.values().filter(|run| run.state().life == State::Done).cloned().collect();
    ended.sort_by_cached_key(|run| std::cmp::Reverse(run.state().last_call));
    for run in ended.iter().skip(MAX_ENDED_WITH_OUTPUT) {
        let mut state = run.state();
        state.unread.take();
        state.forget_cells();
    }
    for run in ended.iter().skip(MAX_ENDED) {
        runs.remove(&run.name);
    }
}

/// A name is also that of a folder, and a part of a URL.
pub(super) fn check_name(name: &str) -> Result<(), Error> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=64).contains(&name.len()) && name.bytes().all(allowed) && !name.starts_with('.') {
        return Ok(());
    }
    let shown: String = name.chars().take(80).collect();
    Err(Error::invalid_request(format!("{shown:?} cannot be the name of a session"))
        .with_hint("use 1 to 64 letters, digits, '.', '_' and '-', and do not start with '.'"))
}

impl std::fmt::Debug for Sessions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.list()).finish()
    }
}
