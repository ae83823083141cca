//! `/files`: the contents of files, up and down.

use std::convert::Infallible;
use std::io::Read;
use std::sync::Arc;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Uri, header};
use axum::response::IntoResponse;
use flate2::read::MultiGzDecoder;
use futures_util::stream;
use handler_host::Error;
use serde_json::{Value, json};

use super::failure::Failure;
use super::filesystem::name_of;
use super::gate::FileQuery;
use super::registry::Live;
use super::{Answer, ok, shown};
use crate::budget::Share;
use crate::guard::{self, BodyShare};
use crate::sidecar::off_thread;

pub(super) const PATH: &str = "/files";
const MAX_FILES: usize = 10_000;
/// How much of a gzip body is inflated between two looks at the budget.
const STEP: u64 = 1 << 20;

/// The file is passed on piece by piece. If reading it fails, the response breaks off, so that no part passes for all.
pub(super) async fn download(live: Extension<Arc<Live>>, uri: Uri) -> Answer {
    let reader = live.sandbox.read_file(&FileQuery::of(&uri)?.path).await?;
    let pieces = stream::try_unfold(reader, |mut reader| async move {
        Ok::<_, Error>(reader.next().await?.map(|piece| (piece, reader)))
    });
    // A browser that follows a link must not run what the sandbox wrote.
    let headers = [(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(pieces)).into_response())
}

pub(super) async fn upload(
    live: Extension<Arc<Live>>,
    Extension(share): BodyShare,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Answer {
    let FileQuery { path, .. } = FileQuery::of(&uri)?;
    let text_of = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let body = match text_of(header::CONTENT_ENCODING) {
        None | Some("identity") => body,
        Some("gzip") => {
            let limit = live.owner().options.max_body;
            off_thread(move || inflate(&body, limit, &share)).await?
        }
        Some(other) => return Err(Failure::not_offered(&format!("the encoding {:?}", shown(other)))),
    };
    let files = match text_of(header::CONTENT_TYPE).filter(|kind| kind.starts_with("multipart/")) {
        Some(kind) => {
            parts(kind, body).await.map_err(|why| Failure::invalid(format!("the form is not valid: {why}")))?
        }
        None => vec![(String::new(), body)],
    };
    // A link that is signed for one path must write no other.
    let most = if path.is_empty() { MAX_FILES } else { 1 };
    if files.is_empty() || files.len() > most {
        return Err(Failure::invalid(format!("an upload has one file with a `path`, or up to {MAX_FILES} without")));
    }
    if path.is_empty() && files.iter().any(|(name, _)| name.is_empty()) {
        return Err(Failure::invalid("a file of the upload has no path"));
    }
    let mut written = Vec::<Value>::new();
    for (name, contents) in files {
        let path = live.sandbox.write_file(if path.is_empty() { &name } else { &path }, &contents).await?;
        written.push(json!({"name": name_of(&path), "type": "file", "path": path.to_string_lossy()}));
    }
    ok(&written)
}

fn inflate(packed: &[u8], limit: u64, share: &Share) -> Result<Bytes, Failure> {
    let (mut decoder, mut plain) = (MultiGzDecoder::new(packed), Vec::new());
    loop {
        let read = decoder.by_ref().take(STEP).read_to_end(&mut plain);
        match read.map_err(|why| Failure::invalid(format!("the body is not valid gzip: {why}")))? {
            _ if plain.len() as u64 > limit => return Err(guard::too_large(limit).into()),
            0 => return Ok(plain.into()),
            _ => share.cover((packed.len() + plain.len()) as u64)?,
        }
    }
}

/// The name and contents of each part that is called `file`. It stops at one more than may be taken.
async fn parts(content_type: &str, body: Bytes) -> Result<Vec<(String, Bytes)>, multer::Error> {
    let whole = stream::iter([Ok::<_, Infallible>(body)]);
    let (mut form, mut files) = (multer::Multipart::new(whole, multer::parse_boundary(content_type)?), Vec::new());
    while files.len() <= MAX_FILES
        && let Some(part) = form.next_field().await?
    {
        if part.name() == Some("file") {
            // How the SDKs' HTTP libraries write what a quoted name cannot hold.
            let escapes = [("%22", "\""), ("%0A", "\n"), ("%0D", "\r"), ("%09", "\t"), (r"\\", r"\")];
            let name = part.file_name().unwrap_or_default().to_owned();
            let name = escapes.iter().fold(name, |name, (escape, plain)| name.replace(escape, plain));
            files.push((name, part.bytes().await?));
        }
        tokio::task::consume_budget().await;
    }
    Ok(files)
}
