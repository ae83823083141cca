//! One module for each subcommand, with its `Args` and its `main`.

pub(crate) mod agent;
mod cache;
mod check;
mod describe;
pub(crate) mod exec;
mod help;
pub(crate) mod mcp;
mod reference;
mod run;
mod runs;
pub(crate) mod serve;
pub(crate) mod session;
mod source;
mod warm;
pub(crate) mod worker;
mod wrapper;

use std::process::ExitCode;

use handler_host::{Error, Host};

use crate::runtime::block_on;
use crate::signals::Signals;

#[derive(clap::Subcommand)]
// Only the chosen command's flags are built, which every one-off call would pay for.
#[command(defer = true)]
#[command(help_template = help::LAYOUT, after_help = help::OVERVIEW)]
#[allow(clippy::large_enum_variant, reason = "there is one value, made once")]
pub(crate) enum Command {
    /// Run a handler in a sandbox and print its result
    #[command(help_template = help::LAYOUT, after_help = help::RUN)]
    Run(run::Args),
    /// Print a handler's description, and the JSON Schemas of its input and its result
    #[command(help_template = help::LAYOUT, after_help = help::DESCRIBE)]
    Describe(describe::Args),
    /// Run a shell, Python or Node script in a sandbox
    #[command(help_template = help::LAYOUT, after_help = help::EXEC)]
    Exec(exec::Args),
    /// Check that this machine has what it needs to run handlers
    #[command(help_template = help::LAYOUT, after_help = help::CHECK)]
    Check(check::Args),
    /// Start a server that runs handlers over HTTP
    #[command(help_template = help::LAYOUT, after_help = help::SERVE)]
    Serve(serve::Args),
    /// List, show or cancel the runs that were submitted to the server
    #[command(help_template = help::LAYOUT, after_help = help::RUNS)]
    Runs(runs::Args),
    /// Run commands in a shell that keeps its state between them
    #[command(help_template = help::LAYOUT, after_help = help::SESSION)]
    Session(session::Args),
    /// Run handlers for Temporal workflows
    #[command(help_template = help::LAYOUT, after_help = help::WORKER)]
    Worker(worker::Args),
    /// Give an AI agent tools that run code in a sandbox, over MCP
    #[command(help_template = help::LAYOUT, after_help = help::MCP)]
    Mcp(mcp::Args),
    /// Give a task to a language model, and run the scripts that it writes
    #[command(help_template = help::LAYOUT, after_help = help::AGENT)]
    Agent(agent::Args),
    /// Build the WASI engines ahead of time, so that no call waits for them
    #[command(help_template = help::LAYOUT, after_help = help::WARM)]
    Warm(warm::Args),
    /// List, remove or install the packages that handlers use
    #[command(help_template = help::LAYOUT, after_help = help::CACHE)]
    Cache(cache::Args),
    /// Print a program that calls a handler without this command
    #[command(help_template = help::LAYOUT, after_help = help::WRAPPER)]
    Wrapper(wrapper::Args),
    /// Print a script that adds tab completion to your shell
    #[command(help_template = help::LAYOUT, after_help = help::COMPLETIONS)]
    Completions(reference::CompletionsArgs),
    /// Print a manual page, or install all of them
    #[command(help_template = help::LAYOUT, after_help = help::MAN)]
    Man(reference::ManArgs),
    /// Print the tables of docs/cli.md or docs/settings.md
    #[command(hide = true)]
    DocTables(reference::TablesArgs),
    /// Run the script that exec --user hands over
    #[command(hide = true)]
    ExecForCaller,
    /// Compile the plugin that a host hands over
    #[command(hide = true)]
    CompileForHost,
}

impl Command {
    /// Runs the command. The caller prints an error, and exits with the code of its kind.
    pub(crate) fn main(self) -> Result<ExitCode, Error> {
        match self {
            Self::Run(args) => run::main(args),
            Self::Describe(args) => describe::main(args),
            Self::Check(args) => check::main(args),
            Self::Serve(args) => serve::main(args),
            Self::Runs(args) => runs::main(args),
            Self::Session(args) => session::main(args),
            Self::Worker(args) => worker::main(args),
            Self::Exec(args) => exec::main(args),
            Self::Mcp(args) => mcp::main(args),
            Self::Agent(args) => agent::main(args),
            Self::ExecForCaller => exec::other_user::main(),
            Self::CompileForHost => {
                Ok(handler_host::run_plugin_compiler().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
            }
            Self::Warm(args) => warm::main(args),
            Self::Cache(args) => cache::main(args),
            Self::Wrapper(args) => wrapper::main(args),
            Self::Completions(args) => reference::completions(args),
            Self::Man(args) => reference::man(args),
            Self::DocTables(args) => reference::tables(args),
        }
    }
}

/// Does the work unless a signal comes first, and then shuts the host down.
fn until_signal(host: &Host, work: impl Future<Output = Result<ExitCode, Error>>) -> Result<ExitCode, Error> {
    block_on(async {
        let mut signals = Signals::catch()?;
        let ended = tokio::select! {
            done = work => done,
            signal = signals.next() => Ok(signal.exit_code()),
        };
        host.shutdown().await;
        ended
    })
}
