//! The cells of named sessions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::check_language;
use super::progress::{LastCell, Progress};
use super::run::{Execution, Place, check};
use super::{Cell, CellReply, Context, RunningCell};
use crate::session::manager::check_name;
use crate::session::run::Run;
use crate::session::{Exec, ExecState, Sessions, State};
use crate::{Error, ErrorKind, Language};

/// Each language has one interpreter in a session, which shares the shell's sandbox.
impl Sessions {
    /// Runs a cell, and starts the session if it needs to. The reply is `busy` if that language is running another.
    ///
    /// If the [wait](Cell::wait) ends first, the reply is `running`, and [`Self::wait_for_cell`] gives the rest. Dropping
    /// the future stops nothing. As with [`Self::exec`], the reply is `ended` if the session has gone unnoticed.
    pub async fn cell(&self, name: &str, cell: Cell) -> Result<CellReply, Error> {
        let (run, context) = self.context_for(name, &cell).await?;
        let Some(context) = context else { return Ok(ended(&run, &cell)) };
        let Ok(turn) = context.shared.interpreter.clone().try_lock_owned() else {
            return Ok(CellReply::empty(ExecState::Busy));
        };
        let (language, wait) = (cell.language.runs_as(), cell.wait.unwrap_or(self.config().command_waits.total));
        let (last, is_state_lost) = history(&run, language);
        let place = Place { turn: Some(turn), last: None, is_state_lost };
        let running = Arc::new(Execution::start(&context, cell, place).await?);
        run.state().lost_cells.remove(&language);
        last.set(running.clone());
        Ok(collect(&run, &running, wait).await)
    }

    /// Waits for the last cell that has begun in this language, and gives what is new since its last reply. The output
    /// of one from [`Self::start_cell`] goes only to its own caller.
    ///
    /// The default wait is the total of [those for output](crate::session::SessionsBuilder::output_waits). If there was
    /// no such cell, the error has the type `NotFound`.
    pub async fn wait_for_cell(
        &self,
        name: &str,
        language: Language,
        wait: Option<Duration>,
    ) -> Result<CellReply, Error> {
        let (run, running) = self.last_cell(name, language)?;
        Ok(collect(&run, &running, wait.unwrap_or(self.config().output_waits.total)).await)
    }

    /// Interrupts that cell, as [`RunningCell::interrupt`] does, and waits for its end.
    pub async fn interrupt_cell(&self, name: &str, language: Language) -> Result<CellReply, Error> {
        let (run, running) = self.last_cell(name, language)?;
        running.interrupt();
        Ok(collect(&run, &running, Duration::MAX).await)
    }

    /// Starts a cell whose events you follow, and starts the session if it needs to. It waits behind other cells.
    pub async fn start_cell(&self, name: &str, cell: Cell) -> Result<RunningCell, Error> {
        let (run, context) = self.context_for(name, &cell).await?;
        if let Some(context) = context {
            let language = cell.language.runs_as();
            let (last, is_state_lost) = history(&run, language);
            let running =
                Execution::start(&context, cell, Place { turn: None, last: Some(last), is_state_lost }).await?;
            run.state().lost_cells.remove(&language);
            return Ok(running);
        }
        let progress = Arc::new(Progress::default());
        progress.finish(ended(&run, &cell));
        Ok(RunningCell { progress, interrupt: Default::default() })
    }

    /// There is no context if the session has ended.
    async fn context_for(&self, name: &str, cell: &Cell) -> Result<(Arc<Run>, Option<Context>), Error> {
        check_name(name)?;
        check(cell, &self.config())?;
        let refuse_remote = |target: &str| {
            Error::invalid_request(format!(
                "session {name} is on the SSH target {target:?}, and cells run only on this machine"
            ))
        };
        let target = match self.find(name) {
            Some(run) => run.ssh.clone(),
            None => self.stored_target(name).await?,
        };
        if let Some(target) = target {
            return Err(refuse_remote(&target));
        }
        let run = self.for_code(name, &Exec::output()).await?;
        run.started().await?;
        run.state().last_call = Instant::now();
        let inside = run.state().inside.clone().filter(|inside| !inside.ended.is_cancelled());
        match (inside, &run.ssh) {
            (_, Some(target)) => Err(refuse_remote(target)),
            (Some(inside), None) => Ok((run.clone(), Some(Context::default_of(&inside, cell.language)?))),
            (None, None) => {
                run.ended().await;
                Ok((run, None))
            }
        }
    }

    fn last_cell(&self, name: &str, language: Language) -> Result<(Arc<Run>, Arc<RunningCell>), Error> {
        check_name(name)?;
        let language = check_language(language)?;
        let found = self.find(name).and_then(|run| {
            let running = run.state().cells.get(&language).and_then(LastCell::get);
            Some((run, running?))
        });
        found.ok_or_else(|| {
            Error::invalid_request(format!("session {name} has had no cell in {language}")).with_type("NotFound")
        })
    }
}

/// Where the language's last cell is noted, and whether the next must say that the state is lost.
fn history(run: &Run, language: Language) -> (LastCell, bool) {
    let mut state = run.state();
    (state.cells.entry(language).or_default().clone(), state.lost_cells.contains(&language))
}

async fn collect(run: &Run, running: &RunningCell, wait: Duration) -> CellReply {
    let reply = running.reply_within(wait).await;
    if reply.state == ExecState::Ended {
        run.ended().await;
    }
    let mut state = run.state();
    state.last_call = Instant::now();
    state.told |= reply.state == ExecState::Ended && state.life == State::Done;
    reply
}

fn ended(run: &Run, cell: &Cell) -> CellReply {
    run.state().cells.remove(&cell.language.runs_as());
    let reply = run.reply(ExecState::Ended, None);
    let code = reply.exit_code.map(|code| format!("its shell exited with code {code}"));
    let reason = reply.reason.or(code).unwrap_or_else(|| "its shell exited".into());
    let error = Error::new(ErrorKind::Exited, format!("the cell did not run, as the session has ended: {reason}"))
        .with_type("SandboxEnded")
        .with_hint("the next cell starts a new session, with none of the old one's variables");
    CellReply { error: Some(error), state_lost: true, ..CellReply::empty(ExecState::Ended) }
}
