//! `handler cache`.

use std::fmt::Write as _;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use bytesize::ByteSize;
use handler_host::{Error, Host, Limits, PackageSet, Policy};

use super::{help, source};
use crate::flags::{PolicyFlags, SettingsFlags};
use crate::print;
use crate::settings::{Settings, flag};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one value, made once")]
enum Action {
    /// List the cached sets of packages
    #[command(help_template = help::LAYOUT, after_help = help::CACHE_LIST)]
    List {
        /// Print the list as a JSON array, with the version of every package
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        settings: SettingsFlags,
    },
    /// Remove the cached sets of packages that are not in use
    #[command(help_template = help::LAYOUT, after_help = help::CACHE_PRUNE)]
    Prune {
        /// Remove only the sets that have not been used for this long, such as 30d
        #[arg(long, value_name = "TIME", value_parser = flag::<Duration>)]
        older_than: Option<Duration>,
        #[command(flatten)]
        settings: SettingsFlags,
    },
    /// Install the packages that handlers declare, without running the handlers
    #[command(help_template = help::LAYOUT, after_help = help::CACHE_ADD)]
    Add {
        /// The handlers' files or folders
        #[arg(value_name = "FILE|DIR", required = true)]
        paths: Vec<PathBuf>,
        #[command(flatten)]
        policy: PolicyFlags,
    },
}

pub(crate) fn main(args: Args) -> Result<ExitCode, Error> {
    let host = |flags: SettingsFlags| Ok(Settings::load(&flags.into())?.host_builder(Policy::default()).build());
    let printed = match args.action {
        Action::List { json: true, settings } => {
            print::json(&host(settings)?.package_sets()?.iter().map(as_json).collect::<Vec<_>>())
        }
        Action::List { settings, .. } => print::text(&print::harmless(&table(&host(settings)?.package_sets()?))),
        Action::Prune { older_than, settings } => {
            let host: Host = host(settings)?;
            let removed = host.prune_package_sets(older_than.unwrap_or_default())?;
            let (freed, kept) = (ByteSize(removed.iter().map(|set| set.bytes).sum()), host.package_sets()?.len());
            print::note(&format!("sets removed: {} ({freed}); in use or recent: {kept}", removed.len()));
            Ok(())
        }
        Action::Add { paths, policy } => return add(&paths, &policy),
    };
    Ok(printed.map_or_else(print::lost_output, |()| ExitCode::SUCCESS))
}

fn add(paths: &[PathBuf], flags: &PolicyFlags) -> Result<ExitCode, Error> {
    let settings = Settings::load(flags)?;
    let host = settings.host_builder(settings.policy(Limits::default())?).spares(0).build();
    super::until_signal(&host, async {
        for path in paths {
            host.install(source::read(path, None)?).await?;
        }
        Ok(ExitCode::SUCCESS)
    })
}

fn as_json(set: &PackageSet) -> serde_json::Value {
    serde_json::json!({
        "id": set.id,
        "target": set.target,
        "requested": set.requested,
        "resolved": set.resolved,
        "installer": set.installer,
        "bytes": set.bytes,
        "last_used": humantime::format_rfc3339_seconds(set.last_used.max(std::time::UNIX_EPOCH)).to_string(),
        "in_use": set.in_use,
    })
}

fn table(sets: &[PackageSet]) -> String {
    let mut text = String::new();
    let mut row = |[id, target, size, used, packages]: [&str; 5]| {
        let _ = writeln!(text, "{id:<8}  {target:<18}  {size:>10}  {used:<10}  {packages}");
    };
    row(["ID", "FOR", "SIZE", "LAST USED", "PACKAGES"]);
    for set in sets {
        let date = humantime::format_rfc3339_seconds(set.last_used.max(std::time::UNIX_EPOCH)).to_string();
        let packages: Vec<_> = set.resolved.iter().map(|(name, version)| format!("{name} {version}")).collect();
        let (size, used) = (ByteSize(set.bytes).to_string(), if set.in_use { "in use" } else { &date[..10] });
        row([&set.id[..8], &set.target, &size, used, &packages.join(", ")]);
    }
    text
}
