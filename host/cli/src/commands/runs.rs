//! `handler runs`: a client of the running server's submitted runs and history.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use handler_host::{Error, ErrorKind, Json, Outcome};
use hyper::Method;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::help;
use crate::client::Client;
use crate::flags::SettingsFlags;
use crate::settings::{Settings, flag};
use crate::{exit, print};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the server's stored runs, newest first
    #[command(help_template = help::LAYOUT, after_help = help::RUNS_LIST)]
    List(ListArgs),
    /// Print the state of a run, and its result once it is done
    #[command(help_template = help::LAYOUT, after_help = help::RUNS_SHOW)]
    Show {
        /// The run's id
        id: String,
        /// Wait this long for the run to be done
        #[arg(long, value_name = "TIME", value_parser = flag::<Duration>)]
        wait: Option<Duration>,
        /// Print the record and the whole outcome as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Cancel a run or a call that is queued or running
    #[command(help_template = help::LAYOUT, after_help = help::RUNS_CANCEL)]
    Cancel {
        /// The run's id
        id: String,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
struct ListArgs {
    /// List only the runs in this state
    #[arg(long, default_value = "all", value_parser = ["queued", "running", "done", "all"])]
    state: String,
    /// List only the runs of this named handler
    #[arg(long, value_name = "NAME")]
    handler: Option<String>,
    /// List only the runs that have this label (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// List only the runs accepted since this time: in UTC, such as 2026-03-01T09:30:00Z, or how long ago, such as 2h
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<String>,
    /// List only the runs accepted before this time, written as for --since
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<String>,
    /// List at most this many runs
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    /// Print the records as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct Common {
    /// Act on the runs of this tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Find the server through this data folder, the one that handler serve uses [default: $XDG_DATA_HOME/handler]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    #[command(flatten)]
    settings: SettingsFlags,
}

#[derive(Serialize, Deserialize)]
struct Page {
    runs: Vec<Json>,
    next: Option<String>,
}

#[derive(Deserialize)]
struct Record {
    id: String,
    state: String,
    tenant: Option<String>,
    handler: Option<String>,
    language: String,
    labels: BTreeMap<String, String>,
    created_at: String,
    started_at: Option<String>,
    ended_at: Option<String>,
    error_kind: Option<ErrorKind>,
    outcome: Option<Outcome>,
}

pub(crate) fn main(args: Args) -> Result<ExitCode, Error> {
    super::block_on(async {
        match args.action {
            Action::List(args) => list(args).await,
            Action::Show { id, wait, json, common } => show(&id, wait.unwrap_or_default(), json, &common).await,
            Action::Cancel { id, common } => {
                common.client()?.fetch(Method::DELETE, &common.path(Some(&id), &[]), "").await?;
                Ok(ExitCode::SUCCESS)
            }
        }
    })
}

impl Common {
    fn client(&self) -> Result<Client, Error> {
        Client::find(&Settings::load(&self.settings.clone().into())?, self.data.as_deref())
    }

    fn path(&self, id: Option<&str>, query: &[(&str, &str)]) -> String {
        let encoded = |text: &str| text.bytes().map(|byte| format!("%{byte:02X}")).collect::<String>();
        let pairs = query.iter().copied().chain(self.tenant.as_deref().map(|name| ("tenant", name)));
        let query: Vec<_> = pairs.map(|(name, value)| format!("{name}={}", encoded(value))).collect();
        format!("/v1/runs{}?{}", id.map_or_else(String::new, |id| format!("/{}", encoded(id))), query.join("&"))
    }
}

async fn list(args: ListArgs) -> Result<ExitCode, Error> {
    let (client, wanted) = (args.common.client()?, args.limit as usize);
    let mut found = Page { runs: Vec::new(), next: None };
    loop {
        let limit = (wanted - found.runs.len()).to_string();
        let mut query = vec![("state", &*args.state), ("limit", &*limit)];
        let optional =
            [("handler", &args.handler), ("since", &args.since), ("until", &args.until), ("cursor", &found.next)];
        query.extend(optional.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?))));
        query.extend(args.label.iter().map(|label| ("label", &**label)));
        let page: Page = parse(&client.fetch(Method::GET, &args.common.path(None, &query), "").await?)?;
        found.runs.extend(page.runs);
        found.next = page.next;
        if found.next.is_none() || found.runs.len() >= wanted {
            break;
        }
    }
    if args.json {
        return Ok(print::json(&found).map_or_else(print::lost_output, |()| ExitCode::SUCCESS));
    }
    let records = found.runs.iter().map(|run| parse(run.as_str().as_bytes())).collect::<Result<Vec<_>, _>>()?;
    if let Err(why) = print::text(&table(&records)) {
        return Ok(print::lost_output(why));
    }
    if found.next.is_some() {
        print::note("there are older runs, which a higher --limit lists");
    }
    Ok(ExitCode::SUCCESS)
}

async fn show(id: &str, wait: Duration, json: bool, common: &Common) -> Result<ExitCode, Error> {
    let (client, deadline) = (common.client()?, Instant::now() + wait);
    // The server caps each wait.
    let (answer, record) = loop {
        let left = deadline.saturating_duration_since(Instant::now()).as_millis().to_string();
        let answer = client.fetch(Method::GET, &common.path(Some(id), &[("wait_ms", &left)]), "").await?;
        let record: Record = parse(&answer)?;
        if record.state == "done" || Instant::now() >= deadline {
            break (answer, record);
        }
    };
    let unfinished = (record.state != "done").then_some(ErrorKind::Timeout);
    let code = record.error_kind.or(unfinished).map_or(ExitCode::SUCCESS, exit::code);
    if json {
        return Ok(print::json(&parse::<Json>(&answer)?).map_or_else(print::lost_output, |()| code));
    }
    let fields = [
        ("id", Some(record.id.clone())),
        ("tenant", record.tenant.clone()),
        ("state", Some(record.ending())),
        ("handler", Some(record.what())),
        ("labels", Some(record.label_list()).filter(|labels| !labels.is_empty())),
        ("created", Some(record.created_at.clone())),
        ("started", record.started_at.clone()),
        ("ended", record.ended_at.clone()),
        ("result", record.outcome.as_ref().and_then(|outcome| Some(outcome.output.as_ref()?.as_str().to_owned()))),
    ];
    let lines = fields.into_iter().filter_map(|(name, value)| Some(format!("{name:9}{}\n", one_line(&value?))));
    let printed = print::text(&lines.collect::<String>());
    if let Some(outcome) = &record.outcome {
        for log in [&outcome.stdout, &outcome.stderr].into_iter().filter(|log| !log.is_empty()) {
            print::to_stderr(format!("{}\n", print::harmless_log(log.trim_end_matches('\n'))));
        }
        for warning in &outcome.warnings {
            print::warning(warning);
        }
        if let Some(error) = &outcome.error {
            print::error(error);
        }
    }
    Ok(printed.map_or_else(print::lost_output, |()| code))
}

impl Record {
    fn ending(&self) -> String {
        match (&*self.state, self.error_kind) {
            ("done", kind) => format!("done: {}", kind.map_or("ok", ErrorKind::as_str)),
            (state, _) => state.into(),
        }
    }

    fn what(&self) -> String {
        self.handler.clone().unwrap_or_else(|| format!("({})", self.language))
    }

    fn label_list(&self) -> String {
        Vec::from_iter(self.labels.iter().map(|(key, value)| format!("{key}={value}"))).join(" ")
    }
}

fn table(records: &[Record]) -> String {
    const TENANT: usize = 1;
    let row = |record: &Record| {
        let (id, tenant, created) = (record.id.clone(), record.tenant.clone(), record.created_at.clone());
        [id, tenant.unwrap_or_default(), record.ending(), record.what(), created, record.label_list()]
            .map(|cell| one_line(&cell))
    };
    let heading = ["ID", "TENANT", "STATE", "HANDLER", "CREATED", "LABELS"].map(str::to_owned);
    let rows: Vec<_> = [heading].into_iter().chain(records.iter().map(row)).collect();
    let has_tenants = records.iter().any(|record| record.tenant.is_some());
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let columns: Vec<_> =
        (0..5).filter(|column| has_tenants || *column != TENANT).map(|column| (column, width(column))).collect();
    let line = |row: &[String; 6]| {
        let padded: String = columns.iter().map(|&(column, width)| format!("{:width$}  ", row[column])).collect();
        (padded + &row[5]).trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// A caller's label must not pass for a row of its own.
fn one_line(text: &str) -> String {
    print::harmless(text).replace('\n', "\\n").replace('\t', "\\t")
}

/// A time as the server takes it.
fn moment(text: &str) -> Result<String, String> {
    let ago = |time| SystemTime::now().checked_sub(time).unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH);
    let time = humantime::parse_rfc3339_weak(text).ok().or_else(|| humantime::parse_duration(text).ok().map(ago));
    let time = time.ok_or("expected a time in UTC such as 2026-03-01T09:30:00Z, or how long ago, such as 2h")?;
    Ok(humantime::format_rfc3339_micros(time).to_string())
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json)
        .map_err(|why| Error::new(ErrorKind::Internal, format!("cannot read the server's answer: {why}")))
}
