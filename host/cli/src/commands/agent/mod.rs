//! `handler agent`: ask a model for a script, run it, show the model what happened, and repeat.

mod model;
mod reply;

use std::num::NonZeroU32;
use std::process::ExitCode;
use std::time::Duration;

use handler_host::workspace::{Report, ScriptLanguage};
use handler_host::{Error, ErrorKind, Limits, Policy, Runtime, SandboxMode};

use self::model::{Completion, Message, Model};
use self::reply::Reply;
use super::exec::{self, Echo, ExecFlags, Executor, Job, Stopped};
use crate::exit::invalid;
use crate::print;
use crate::settings::{Settings, flag, section};
use crate::signals::Signals;

const INSTRUCTIONS: &str = include_str!("instructions.txt");
/// How many characters of a script's output the model sees.
const MAX_OUTPUT: usize = 30_000;
const MAX_FILES: usize = 50;

section! {
    struct AgentSettings {
        /// The base URL of an OpenAI-compatible API, such as `http://127.0.0.1:8080/v1`.
        url: Option<String>,
        /// The name of the model to ask for at `url`.
        model: Option<String>,
        /// The environment variable that holds the API key. Default: `HANDLER_API_KEY`.
        key_env: Option<String>,
        /// A shell command to call in place of `url`. It must read the conversation so far on stdin, and print the
        /// model's reply.
        command: Option<String>,
        /// How many replies the model may give before the agent gives up. Default: 20.
        max_calls: Option<NonZeroU32>,
        /// How long to wait for one reply from the model. Default: 10m.
        reply_timeout: Option<Duration>,
        /// How many times to retry a request after a lost connection or a status of 408, 429 or 5xx. Default: 4.
        retries: Option<u32>,
    }
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The task, in your own words [default: read it from stdin]
    task: Vec<String>,
    /// Call the model through the OpenAI-compatible API at this base URL
    #[arg(long)]
    url: Option<String>,
    /// The name of the model to ask for at --url
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Read the API key from this environment variable [default: HANDLER_API_KEY]
    #[arg(long, value_name = "NAME")]
    key_env: Option<String>,
    /// Call the model with this shell command, in place of --url. It must read the conversation so far on stdin, and
    /// print the reply
    #[arg(long, conflicts_with = "url")]
    command: Option<String>,
    /// Give up if the model is not done after this many replies [default: 20]
    #[arg(long, value_name = "N", value_parser = flag::<NonZeroU32>)]
    max_calls: Option<NonZeroU32>,
    #[command(flatten)]
    flags: ExecFlags,
}

pub(crate) fn main(args: Args) -> Result<ExitCode, Error> {
    let Args { task, url, model, key_env, command, max_calls, flags } = args;
    let (mut settings, language) = (flags.settings()?, flags.language()?.unwrap_or(ScriptLanguage::Shell));
    let packages = flags.packages;
    exec::packages::add_to_base(&mut settings, &packages, language);
    let mut own = settings.sections.agent.clone();
    if url.is_some() || command.is_some() {
        (own.url, own.command) = (None, None);
    }
    let flags = AgentSettings { url, model, key_env, command, max_calls, ..AgentSettings::default() };
    section::Setting::overlay(&mut own, flags);

    let mut policy = settings.policy(Limits::for_builds())?;
    let key = own.key()?;
    if let Some(key) = &key {
        withhold(key, &mut policy, settings.sections.exec.runner.is_some())?;
    }
    let model = Model::new(&own, key)?;
    let task = match &task[..] {
        [] => exec::read_text(None, "task", policy.limits.max_source)?,
        words => words.join(" "),
    };
    if task.trim().is_empty() {
        return Err(invalid("the task is empty").with_hint("give it as arguments, or on stdin"));
    }
    if policy.runtime != Runtime::Process {
        let refusal =
            Error::new(ErrorKind::Denied, "scripts run only in the process runtime, and the policy names wasi");
        return Err(refusal.with_hint("use --runtime process"));
    }
    let instructions = INSTRUCTIONS
        .replace("{timeout}", &humantime::format_duration(policy.limits.timeout).to_string())
        .replace("{surroundings}", &surroundings(&settings, &policy));
    let transcript = vec![Message::new("system", instructions), Message::new("user", task)];
    let executor = Executor::new(&settings, policy)?;
    let agent = Agent { model, executor, language, max_calls: own.max_calls.map_or(20, NonZeroU32::get) };
    super::block_on(async {
        let mut signals = Signals::catch()?;
        let work = async {
            tokio::select! {
                installed = exec::packages::install_base(&agent.executor.host, &packages, language) => installed?,
                signal = signals.next() => return Err(Stopped::Signal(signal)),
            }
            agent.work(transcript, &mut signals).await
        };
        let ended = work.await;
        agent.executor.shutdown().await;
        match ended {
            Ok(answer) => Ok(print::text(&format!("{}\n", print::harmless(&answer)))
                .map_or_else(print::lost_output, |()| ExitCode::SUCCESS)),
            Err(Stopped::Unfit(error) | Stopped::Failed(error)) => Err(error),
            Err(Stopped::Signal(signal)) => Ok(signal.exit_code()),
        }
    })
}

/// What the model's scripts can reach and import. Of a runner's sandbox we know nothing.
fn surroundings(settings: &Settings, policy: &Policy) -> String {
    if settings.sections.exec.runner.is_some() {
        return "It may have no network.".into();
    }
    let network = match &policy.grants.net[..] {
        _ if policy.sandbox == SandboxMode::Off => "any".into(),
        [] => "none".into(),
        hosts => hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
    };
    format!("Network access: {network}. {}", exec::packages::describe(settings, &settings.ceiling()))
}

/// Keeps the API key from scripts, under whatever name this process has it.
fn withhold(key: &str, policy: &mut Policy, has_runner: bool) -> Result<(), Error> {
    // A short key is a placeholder such as `none`, which other values hold by chance.
    let holds_key = |value: &str| if key.len() < 8 { value.trim() == key } else { value.contains(key) };
    if let Some((name, _)) = policy.variables().find(|(_, value)| holds_key(value)) {
        return Err(invalid(format!("the variable {name} would give scripts the API key"))
            .with_hint("leave it out of --env and --secret"));
    }
    if policy.inherit_env || has_runner {
        for (name, _) in std::env::vars_os().filter(|(_, value)| holds_key(&value.to_string_lossy())) {
            policy.env.entry(name.to_string_lossy().into_owned()).or_default();
        }
    }
    Ok(())
}

struct Agent {
    model: Model,
    executor: Executor,
    /// That of a fence that names none.
    language: ScriptLanguage,
    max_calls: u32,
}

impl Agent {
    /// Gives the model's last words.
    async fn work(&self, mut transcript: Vec<Message>, signals: &mut Signals) -> Result<String, Stopped> {
        for call in 1..=self.max_calls {
            let Completion { text, cut_off } = tokio::select! {
                completion = self.model.reply(&transcript) => completion?,
                signal = signals.next() => return Err(Stopped::Signal(signal)),
            };
            // What is missing may have taken back the script or the DONE that did arrive.
            let reply = match cut_off {
                Some(why) => Reply::Malformed(why.into()),
                None => Reply::parse(&text, self.language),
            };
            if !matches!(reply, Reply::Done(_)) {
                print::note(&format!("reply {call} of {}\n{}", self.max_calls, text.trim()));
            }
            let feedback = match reply {
                Reply::Done(answer) => return Ok(answer),
                Reply::Script(language, text) => self.run(language, text, signals).await?,
                Reply::Malformed(why) => {
                    print::warning(&format!("nothing ran: {why}"));
                    format!(
                        "Nothing ran: {why}. Reply with exactly one fenced script (sh, python or js), or with DONE \
                         on the first line and then your answer."
                    )
                }
            };
            transcript.extend([Message::new("assistant", text), Message::new("user", feedback)]);
        }
        let message = format!("the model was not done after {} calls", self.max_calls);
        Err(Error::new(ErrorKind::Exited, message).with_hint("raise --max-calls").into())
    }

    async fn run(&self, language: ScriptLanguage, text: String, signals: &mut Signals) -> Result<String, Stopped> {
        let job = Job {
            language,
            text,
            path: None,
            args: Vec::new(),
            packages: Vec::new(),
            passes_stdin: false,
            merge_output: true,
            list_changes: true,
            by_model: true,
        };
        match self.executor.run(job, Echo::Stderr, signals).await {
            Ok(mut report) => {
                exec::warn_of(&report);
                report.word_hints(crate::hints::for_model);
                print::note(&ending(&report));
                Ok(describe(&report))
            }
            Err(Stopped::Unfit(mut error)) => {
                let line = |hint: Option<String>| hint.map(|hint| format!("\n{hint}")).unwrap_or_default();
                print::warning(&format!("nothing ran: {}{}", error.message, line(crate::hints::of(&error))));
                error.word_hint(crate::hints::for_model);
                let hint = line(error.hint);
                Ok(format!("Nothing ran: {}{hint}\nFind another way, or say DONE.", error.message))
            }
            Err(stopped) => Err(stopped),
        }
    }
}

fn ending(report: &Report) -> String {
    match (&report.error, report.exit_code) {
        (Some(error), _) => format!("stopped: {}", error.message),
        (None, code) => format!("exit code: {}", code.unwrap_or(1)),
    }
}

fn describe(report: &Report) -> String {
    let mut text = ending(report);
    if !report.changed.is_empty() {
        let (shown, more) = report.changed.split_at(report.changed.len().min(MAX_FILES));
        text += &format!("\nfiles created or changed: {}", shown.join(", "));
        text.extend((!more.is_empty()).then(|| format!(", and {} more", more.len())));
    }
    if report.changed_incomplete {
        text += "\nother files may have changed too";
    }
    text.extend(report.warnings.iter().map(|warning| format!("\nwarning: {warning}")));
    if !report.refused_hosts.is_empty() {
        text += &format!("\nthe sandbox refused connections to: {}", report.refused_hosts.join(", "));
    }
    text.extend(report.hint.as_ref().map(|hint| format!("\nhint: {hint}")));
    let characters: Vec<char> = report.stdout.chars().collect();
    match characters.len().saturating_sub(MAX_OUTPUT) {
        _ if characters.is_empty() => text + "\nno output",
        0 => format!("{text}\noutput:\n{}", report.stdout),
        cut => {
            let [head, tail] =
                [&characters[..MAX_OUTPUT / 2], &characters[MAX_OUTPUT / 2 + cut..]].map(String::from_iter);
            format!("{text}\noutput:\n{head}\n[… the middle is left out; print less, or write to a file …]\n{tail}")
        }
    }
}
