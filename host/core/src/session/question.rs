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
    /// Whether line editing or echo is off, as for a menu or a password.
    pub(super) raw: bool,
}

#[derive(Default)]
pub(super) struct Question {
    /// Since when every probe has found the job listening.
    since: Option<Instant>,
    pub(super) asked: bool,
}

impl Question {
    pub(super) fn is_possible(&self) -> bool {
        self.since.is_some()
    }

    /// `quiet` is the time since the last output, and `last` is how the cursor's line ends, if it has text.
    pub(super) fn observe(&mut self, probe: Probe, quiet: Duration, last: Option<char>) {
        let looks_like_a_prompt = last.is_some_and(|last| ":?>])$#".contains(last));
        let patience = match probe.listening {
            Listening::Reading => Duration::from_millis(200),
            Listening::Watching => Duration::from_secs(1),
            Listening::Unknown if probe.raw || looks_like_a_prompt => Duration::from_secs(2),
            Listening::Unknown | Listening::No => return *self = Self::default(),
        };
        let listening = self.since.get_or_insert_with(Instant::now).elapsed();
        // A background job's chatter must not hide a question.
        let insistent = probe.listening == Listening::Reading && listening >= Duration::from_secs(3);
        self.asked = insistent || listening.min(quiet) >= patience;
    }
}
