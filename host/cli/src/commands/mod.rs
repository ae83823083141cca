//! One module for each subcommand, with its `Args` and its `main`.

pub(crate) mod agent;
mod cache;
mod check;
pub(crate) mod exec;
pub(crate) mod mcp;
mod reference;
mod run;
pub(crate) mod serve;
pub(crate) mod session;
mod warm;
pub(crate) mod worker;
mod wrapper;

use std::process::ExitCode;

use handler_host::{Error, ErrorKind};

#[derive(clap::Subcommand)]
// Only the chosen command's flags are built, which every one-off call would pay for.
#[command(defer = true)]
#[allow(clippy::large_enum_variant, reason = "there is one value, made once")]
pub(crate) enum Command {
    /// Run a handler and print its result
    Run(run::Args),
    /// Run a whole script in the current folder, confined and on record
    Exec(exec::Args),
    /// Report what this machine lacks to run handlers
    Check(check::Args),
    /// Serve calls over HTTP: our own API, Dify's sandbox API and Lambda's Invoke API
    Serve(serve::Args),
    /// Use the running server's sessions: shells that keep their state between commands
    Session(session::Args),
    /// Serve the run_handler activity to Temporal
    Worker(worker::Args),
    /// Serve tools to an AI agent over MCP, on stdin and stdout
    Mcp(mcp::Args),
    /// Let a model work on a task by writing scripts
    Agent(agent::Args),
    /// Build the WASI engines now, so that no call waits for them
    Warm(warm::Args),
    /// List, prune or fill the cache of packages
    Cache(cache::Args),
    /// Print a language's wrapper, which runs on its own
    Wrapper(wrapper::Args),
    /// Print a shell's completion script
    Completions(reference::CompletionsArgs),
    /// Print a manual page
    Man(reference::ManArgs),
    /// Print the tables of docs/cli.md or docs/settings.md
    #[command(hide = true)]
    DocTables(reference::TablesArgs),
    /// Run the script that exec --user hands over
    #[command(hide = true)]
    ExecForCaller,
}

impl Command {
    /// Runs the command. The caller prints an error, and exits with the code of its kind.
    pub(crate) fn main(self) -> Result<ExitCode, Error> {
        match self {
            Self::Run(args) => run::main(args),
            Self::Check(args) => check::main(args),
            Self::Serve(args) => serve::main(args),
            Self::Session(args) => session::main(args),
            Self::Worker(args) => worker::main(args),
            Self::Exec(args) => exec::main(args),
            Self::Mcp(args) => mcp::main(args),
            Self::Agent(args) => agent::main(args),
            Self::ExecForCaller => exec::other_user::main(),
            Self::Warm(args) => warm::main(args),
            Self::Cache(args) => cache::main(args),
            Self::Wrapper(args) => wrapper::main(args),
            Self::Completions(args) => reference::completions(args),
            Self::Man(args) => reference::man(args),
            Self::DocTables(args) => reference::tables(args),
        }
    }
}

/// Runs a short-lived command on this thread alone, which starts quickest.
fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|why| Error::new(ErrorKind::Internal, format!("cannot start: {why}")))?;
    let result = runtime.block_on(work);
    // A plain drop would wait for a read of stdin that may never end.
    runtime.shutdown_background();
    result
}
