//! `handler describe`.

use std::path::PathBuf;
use std::process::ExitCode;

use handler_host::{Error, HostBuilder, Limits};

use super::source::{self, LoadFlags};
use crate::flags::PolicyFlags;
use crate::print;
use crate::settings::Settings;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The handler's file or folder
    #[arg(value_name = "FILE|DIR")]
    path: PathBuf,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub(crate) fn main(args: Args) -> Result<ExitCode, Error> {
    let settings = Settings::load(&args.policy)?;
    let builder = settings.host_builder(settings.policy(Limits::default())?).spares(0);
    let host = std::env::current_dir().into_iter().fold(builder, HostBuilder::user_folder).build();
    let request = args.load.apply(source::read(&args.path, args.load.language()?)?);
    super::until_signal(&host, async {
        let description = host.describe(request).await?;
        for warning in &description.warnings {
            print::warning(warning);
        }
        Ok(print::json(&description).map_or_else(print::lost_output, |()| ExitCode::SUCCESS))
    })
}
