//! Parses and edits URLs for the guest, by the WHATWG standard.

use serde::Deserialize;
use serde_json::json;
use url::{Url, quirks};

/// The host's work for a guest is neither counted in its memory nor interrupted, so it must stay small.
const MAX_REQUEST: usize = 4 << 20;

#[derive(Deserialize)]
struct Request {
    href: String,
    base: Option<String>,
    /// A part's name and its new value.
    set: Option<(String, String)>,
}

/// The URL's parts as JSON, or `null` if it is invalid.
pub(super) fn answer(request: &[u8]) -> wasmtime::Result<String> {
    wasmtime::ensure!(request.len() <= MAX_REQUEST, "a URL is longer than 4 MiB");
    let Request { href, base, set } = serde_json::from_slice(request)?;
    let parsed = match base {
        Some(base) => Url::parse(&base).and_then(|base| base.join(&href)),
        None => Url::parse(&href),
    };
    let Ok(mut url) = parsed else { return Ok("null".into()) };
    if let Some((part, value)) = set {
        change(&mut url, &part, &value);
    }
    let parts = json!({
        "href": quirks::href(&url),
        "origin": quirks::origin(&url),
        "protocol": quirks::protocol(&url),
        "username": quirks::username(&url),
        "password": quirks::password(&url),
        "host": quirks::host(&url),
        "hostname": quirks::hostname(&url),
        "port": quirks::port(&url),
        "pathname": quirks::pathname(&url),
        "search": quirks::search(&url),
        "hash": quirks::hash(&url),
    });
    Ok(parts.to_string())
}

/// The standard has a setter ignore a value that does not fit.
fn change(url: &mut Url, part: &str, value: &str) {
    match part {
        "protocol" => _ = quirks::set_protocol(url, value),
        "username" => _ = quirks::set_username(url, value),
        "password" => _ = quirks::set_password(url, value),
        "host" => _ = quirks::set_host(url, value),
        "hostname" => _ = quirks::set_hostname(url, value),
        "port" => _ = quirks::set_port(url, value),
        "pathname" => quirks::set_pathname(url, value),
        "search" => quirks::set_search(url, value),
        "hash" => quirks::set_hash(url, value),
        _ => {}
    }
}
