//! The standard `OTEL_*` variables. No message quotes one that can hold a credential.

use std::collections::BTreeMap;
use std::time::Duration;

use handler_host::TraceContext;
use percent_encoding::percent_decode_str;
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use super::otlp::KeyValue;

const PROTOCOL: &str = "http/protobuf";
const DEFAULT_ENDPOINT: &str = "http://localhost:4318";

pub(super) struct Settings {
    pub(super) url: Url,
    pub(super) headers: HeaderMap,
    pub(super) timeout: Duration,
    pub(super) resource: Vec<KeyValue>,
    pub(super) sampler: Sampler,
    /// The longest that a span waits for its batch to fill.
    pub(super) delay: Duration,
    pub(super) max_queue: usize,
    pub(super) max_batch: usize,
}

impl Settings {
    /// None unless the variables ask for spans. The error says why what they ask for cannot be done.
    pub(super) fn from_env() -> Result<Option<Self>, String> {
        if keyword("OTEL_SDK_DISABLED").is_some_and(|word| word == "true") {
            return Ok(None);
        }
        match keyword("OTEL_TRACES_EXPORTER").as_deref() {
            Some("none") => return Ok(None),
            Some(names) if names.split(',').any(|name| name.trim() == "otlp") => {}
            Some(names) => return Err(format!("OTEL_TRACES_EXPORTER is {names:?}, but the only exporter is otlp")),
            None if variable(&exporter_variable("ENDPOINT")).is_none() => return Ok(None),
            None => {}
        }
        let name = exporter_variable("PROTOCOL");
        if let Some(protocol) = keyword(&name).filter(|protocol| protocol != PROTOCOL) {
            return Err(format!("{name} is {protocol:?}, but the only protocol is {PROTOCOL}, usually on port 4318"));
        }
        let max_queue = number("OTEL_BSP_MAX_QUEUE_SIZE", 2048);
        Ok(Some(Self {
            url: url()?,
            headers: headers()?,
            timeout: Duration::from_millis(number(&exporter_variable("TIMEOUT"), 10_000).into()),
            resource: resource(),
            sampler: Sampler::from_env(),
            delay: Duration::from_millis(number("OTEL_BSP_SCHEDULE_DELAY", 5000).into()),
            max_queue: max_queue as usize,
            max_batch: number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512).min(max_queue) as usize,
        }))
    }
}

/// Chooses the calls whose spans are exported.
#[derive(Clone, Copy)]
pub(super) struct Sampler {
    follows_parent: bool,
    ratio: f64,
}

impl Sampler {
    fn from_env() -> Self {
        const NAME: &str = "OTEL_TRACES_SAMPLER";
        const ARGUMENT: &str = "OTEL_TRACES_SAMPLER_ARG";
        let default = Self { follows_parent: true, ratio: 1.0 };
        let Some(name) = keyword(NAME) else { return default };
        let root = name.strip_prefix("parentbased_");
        let ratio = match root.unwrap_or(&name) {
            "always_on" => 1.0,
            "always_off" => 0.0,
            "traceidratio" => parsed(ARGUMENT, "a number from 0 to 1", |it| (0.0..=1.0).contains(it)).unwrap_or(1.0),
            _ => {
                ignore(NAME, "always_on, always_off or traceidratio, with or without parentbased_ before it");
                return default;
            }
        };
        Self { follows_parent: root.is_some(), ratio }
    }

    pub(super) fn takes(self, parent: Option<&TraceContext>, trace_id: u128) -> bool {
        // The last 56 bits of an id are the random ones, and other samplers also keep the traces where they are highest.
        const RANGE: u64 = 1 << 56;
        match parent {
            Some(parent) if self.follows_parent => parent.is_sampled(),
            _ => trace_id as u64 % RANGE >= ((1.0 - self.ratio) * RANGE as f64) as u64,
        }
    }
}

fn url() -> Result<Url, String> {
    let name = exporter_variable("ENDPOINT");
    let url = Url::parse(&variable(&name).unwrap_or_else(|| DEFAULT_ENDPOINT.into())).ok();
    let url = url.filter(|url| ["http", "https"].contains(&url.scheme()));
    let mut url = url.ok_or_else(|| format!("{name} is not a URL that starts with http:// or https://"))?;
    // The endpoint for traces alone is used as it is.
    if !name.contains("TRACES") {
        url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
    }
    Ok(url)
}

fn headers() -> Result<HeaderMap, String> {
    let header = |(name, value): (String, String)| {
        let mut value = HeaderValue::try_from(value).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::try_from(name).ok()?, value))
    };
    let name = exporter_variable("HEADERS");
    let headers = pairs(&name).and_then(|pairs| pairs.into_iter().map(header).collect());
    headers.ok_or_else(|| format!("{name} is not a list of headers, as in name=value,name=value"))
}

fn resource() -> Vec<KeyValue> {
    const NAME: &str = "OTEL_RESOURCE_ATTRIBUTES";
    let mut attributes = pairs(NAME).unwrap_or_else(|| {
        ignore(NAME, "a list such as key=value,key=value");
        BTreeMap::new()
    });
    attributes.extend(variable("OTEL_SERVICE_NAME").map(|name| ("service.name".into(), name)));
    attributes.entry("service.name".into()).or_insert_with(|| "handler".into());
    attributes.into_iter().map(|(key, value)| KeyValue::text(key, &value)).collect()
}

/// Reads `key=value,key=value`, with percent-encoding. None if it is malformed.
fn pairs(name: &str) -> Option<BTreeMap<String, String>> {
    let decode = |text: &str| Some(percent_decode_str(text.trim()).decode_utf8().ok()?.into_owned());
    let pair = |text: &str| {
        let (key, value) = text.split_once('=')?;
        Some((decode(key).filter(|key| !key.is_empty())?, decode(value)?))
    };
    variable(name).unwrap_or_default().split(',').filter(|text| !text.trim().is_empty()).map(pair).collect()
}

/// The name of the variable that decides: the one for traces if that is set, or else the one for all signals.
fn exporter_variable(option: &str) -> String {
    let own = format!("OTEL_EXPORTER_OTLP_TRACES_{option}");
    if variable(&own).is_some() { own } else { format!("OTEL_EXPORTER_OTLP_{option}") }
}

/// An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}

fn keyword(name: &str) -> Option<String> {
    variable(name).map(|text| text.to_ascii_lowercase())
}

fn number(name: &str, default: u32) -> u32 {
    parsed(name, "a whole number above 0", |number| *number > 0).unwrap_or(default)
}

fn parsed<T: std::str::FromStr>(name: &str, expected: &str, fits: impl Fn(&T) -> bool) -> Option<T> {
    let value = variable(name)?.parse().ok().filter(fits);
    if value.is_none() {
        ignore(name, expected);
    }
    value
}

fn ignore(variable: &str, expected: &str) {
    tracing::warn!(variable, expected, "a variable is not valid, and is ignored");
}
