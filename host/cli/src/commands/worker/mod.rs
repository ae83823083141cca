//! `handler worker`.

#[cfg(feature = "temporal")]
mod run;
pub(crate) mod settings;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use handler_host::Error;

#[cfg(feature = "temporal")]
use self::run::run;
use self::settings::WorkerSettings;
use super::serve::flags::CatalogFlags;
use crate::flags::PolicyFlags;
use crate::settings::section::Setting;
use crate::settings::{Settings, flag};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Connect to Temporal at this address, written as HOST:PORT
    #[arg(long, value_name = "ADDR")]
    temporal: Option<String>,
    /// Take activities from this task queue
    #[arg(long, value_name = "NAME")]
    task_queue: Option<String>,
    /// The Temporal namespace that the task queue is in [default: default]
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
    /// Run at most this many activities at once [default: four for each core, and at least 16]
    #[arg(long, value_name = "N", value_parser = flag::<NonZeroUsize>)]
    slots: Option<NonZeroUsize>,
    #[command(flatten)]
    catalog: CatalogFlags,
    /// Let requests that have the same reuse key share a process. This is quicker, but state carries over between them
    #[arg(long)]
    allow_reuse: bool,
    /// Connect with TLS. An API key or any other --tls flag also turns TLS on
    #[arg(long)]
    tls: bool,
    /// Trust the certificate authorities in this PEM file, in place of the system's
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Expect this name on Temporal's certificate
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Identify the worker with the client certificate in this PEM file
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Read the client certificate's private key from this PEM file
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Read Temporal's API key from this file. If HANDLER_TEMPORAL_API_KEY is set, that is used instead
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub(crate) fn main(args: Args) -> Result<ExitCode, Error> {
    if rustix::process::getpid().is_init() {
        return super::block_on(super::serve::init::supervise(false));
    }
    let mut settings = Settings::load(&args.policy)?;
    settings.host.concurrency = args.slots.or(settings.host.concurrency);
    settings.sections.serve.allow_reuse.overlay(args.allow_reuse.then_some(true));
    args.catalog.apply(&mut settings);
    settings.sections.worker.overlay(WorkerSettings {
        temporal: args.temporal,
        task_queue: args.task_queue,
        namespace: args.namespace,
        tls: args.tls.then_some(true),
        tls_ca: args.tls_ca,
        tls_server_name: args.tls_server_name,
        tls_cert: args.tls_cert,
        tls_key: args.tls_key,
        api_key_file: args.api_key_file,
    });
    run(&settings)
}

#[cfg(not(feature = "temporal"))]
fn run(_: &Settings) -> Result<ExitCode, Error> {
    Err(Error::new(handler_host::ErrorKind::Unavailable, "this build has no Temporal worker")
        .with_hint("build with the `temporal` feature, as `cargo install --locked --path host/cli` does"))
}
