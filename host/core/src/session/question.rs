//! Decides whether a command is waiting for input. Its end is never guessed; only this is.

use std::time::{Duration, Instant};

/// How the foreground job waits for the terminal, from the weakest sign to the strongest.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Listening {
    #[default]
    No,
    /// The system would not say, as for a program that runs as another user.
    Unknown,
    /// It waits for any of several things, and the terminal is one.
    Watching,
    /// It is blocked in a read of the terminal.
    Reading,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Probe {
    pub(super) listening: Listening,
    /// Whether the terminal holds keys back until their line ends.
    pub(super) gathers_lines: bool,
    /// Whether line editing or echo is off, as for a menu or a password.
    pub(super) raw: bool,
}

/// How long a probe's finding stands, unless output suggests a change.
const FRESH: Duration = Duration::from_millis(700);

#[derive(Default)]
pub(super) struct Question {
    probed: Option<Instant>,
    /// Since when every probe has found the job listening.
    since: Option<Instant>,
    pub(super) asked: bool,
}

impl Question {
    pub(super) fn is_possible(&self) -> bool {
        self.since.is_some()
    }

    /// Whether a recent probe found that the job is not listening.
    pub(super) fn is_ruled_out(&self) -> bool {
        !self.is_possible() && self.probed.is_some_and(|at| at.elapsed() < FRESH)
    }

    /// A probe goes through all of a machine's processes, so a job that is steadily at work gets few.
    pub(super) fn needs_probe(&self, last_output: Instant) -> bool {
        let fell_quiet = |probed: Instant| probed < last_output && last_output.elapsed() > Duration::from_millis(100);
        self.is_possible() && !self.asked || self.probed.is_none_or(|at| at.elapsed() >= FRESH || fell_quiet(at))
    }

    /// `quiet` is the time since the last output, and `last` is how the cursor's line ends, if it has text.
    pub(super) fn observe(&mut self, probe: Probe, quiet: Duration, last: Option<char>) {
        self.probed = Some(Instant::now());
        let looks_like_a_prompt = last.is_some_and(|last| ":?>])$#".contains(last));
        let patience = match probe.listening {
            Listening::Reading => Duration::from_millis(200),
            Listening::Watching => Duration::from_secs(1),
            Listening::Unknown if probe.raw || looks_like_a_prompt => Duration::from_secs(2),
            Listening::Unknown | Listening::No => return (self.since, self.asked) = (None, false),
        };
        let listening = self.since.get_or_insert_with(Instant::now).elapsed();
        // A background job's chatter must not hide a question.
        let insistent = probe.listening == Listening::Reading && listening >= Duration::from_secs(3);
        self.asked = insistent || listening.min(quiet) >= patience;
    }
}
