//! The `handler` command: arguments, settings and printing. The work itself is the library's.

mod blocking_file;
mod client;
mod commands;
mod exit;
mod flags;
mod hints;
mod print;
mod runtime;
mod settings;
mod signals;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod static_link;

use std::process::ExitCode;

use clap::Parser;

/// Runs handler(input) in Python, JavaScript, TypeScript, shell or WebAssembly, in a fresh sandbox for each call.
#[derive(Parser)]
#[command(name = "handler", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    handler_host::act_as_supervisor();
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    static_link::use_own_name_services();
    match Cli::try_parse() {
        Ok(cli) => cli.command.main().unwrap_or_else(|error| exit::fail(&error)),
        Err(usage) => exit::usage(usage),
    }
}
