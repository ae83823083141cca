//! How sandboxes are described and listed.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::HeaderName;
use humantime::format_rfc3339_millis;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::failure::Failure;
use super::registry::Live;
use super::{Answer, ok, shown};
use crate::{Sidecar, reply};

/// The SDKs turn features on by this. It promises raw and gzip uploads, and not yet the metadata of files.
const ENVD_VERSION: &str = "0.5.7";
const MAX_PAGE: usize = 100;

static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));

/// What a client needs to call into a sandbox.
pub(super) fn ticket(live: &Live) -> Value {
    let mut ticket = detail(live);
    ticket["envdAccessToken"] = live.access_token.expose().into();
    ticket["trafficAccessToken"] = live.traffic_token.expose().into();
    ticket
}

pub(super) fn detail(live: &Live) -> Value {
    let policy = live.sandbox.policy();
    json!({
        "sandboxID": live.sandbox.id(),
        "templateID": live.origin.template,
        "alias": live.origin.template,
        "clientID": "handler",
        "envdVersion": ENVD_VERSION,
        "state": "running",
        "startedAt": format_rfc3339_millis(live.started).to_string(),
        "endAt": format_rfc3339_millis(live.ends()).to_string(),
        "cpuCount": *CORES,
        "memoryMB": policy.limits.memory >> 20,
        "diskSizeMB": policy.limits.scratch >> 20,
        "allowInternetAccess": !policy.grants.net.is_empty(),
        "metadata": live.origin.metadata,
        "pausedRetentionSeconds": null,
        "expiresAt": null,
    })
}

pub(super) async fn list(
    State(sidecar): State<Arc<Sidecar>>,
    query: Result<Query<Vec<(String, String)>>, QueryRejection>,
) -> Answer {
    let Query(query) = query.map_err(|why| Failure::invalid(why.to_string()))?;
    let mut found = sidecar.sandboxes.all();
    found.retain(|live| live.belongs_to(&sidecar));
    let (mut limit, mut after, mut oldest_first, mut wants_running) = (MAX_PAGE, None::<u64>, false, None);
    for (name, value) in &query {
        let wrong = || Failure::invalid(format!("cannot list by {}={}", shown(name), shown(value)));
        match name.as_str() {
            "metadata" => {
                for pair in value.split('&').filter(|pair| !pair.is_empty()) {
                    let (key, wanted) = pair.split_once('=').ok_or_else(wrong)?;
                    let (key, wanted) = (decode_twice(key), decode_twice(wanted));
                    found.retain(|live| live.origin.metadata.get(&key) == Some(&wanted));
                }
            }
            "state" => *wants_running.get_or_insert(false) |= value.split(',').any(|state| state == "running"),
            "template" => found.retain(|live| live.origin.template == *value),
            "startedAfter" => {
                let time = parse_time(value).ok_or_else(wrong)?;
                found.retain(|live| live.started >= time);
            }
            "order" if value == "asc" || value == "desc" => oldest_first = value == "asc",
            "limit" => limit = value.parse::<usize>().map_err(|_| wrong())?.clamp(1, MAX_PAGE),
            "nextToken" => after = Some(value.parse().map_err(|_| wrong())?),
            _ => return Err(wrong()),
        }
    }
    let rank = |number: u64| if oldest_first { number } else { u64::MAX - number };
    found.retain(|live| wants_running != Some(false) && after.is_none_or(|after| rank(live.number) > rank(after)));
    found.sort_by_key(|live| rank(live.number));
    let response = ok(&Vec::from_iter(found.iter().take(limit).map(|live| detail(live))))?;
    if found.len() <= limit {
        return Ok(response);
    }
    Ok(reply::with_header(response, HeaderName::from_static("x-next-token"), &found[limit - 1].number.to_string()))
}

/// The SDKs escape each key and value, and then write them as a query of their own.
fn decode_twice(text: &str) -> String {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    decode(&decode(&text.replace('+', " ")))
}

/// RFC 3339, with any offset.
fn parse_time(text: &str) -> Option<SystemTime> {
    if text.ends_with('Z') {
        return humantime::parse_rfc3339(text).ok();
    }
    let (local, offset) = text.split_at_checked(text.len().checked_sub("+00:00".len())?)?;
    let local = humantime::parse_rfc3339_weak(local).ok()?;
    let (hours, minutes) = offset.get(1..)?.split_once(':')?;
    let shift = Duration::from_secs(hours.parse::<u64>().ok()? * 3600 + minutes.parse::<u64>().ok()? * 60);
    match offset.get(..1)? {
        "+" => local.checked_sub(shift),
        "-" => local.checked_add(shift),
        _ => None,
    }
}
