//! Tells a file's media type, and whether it is text.

use std::path::Path;

/// How much of a file's start [`identify`] wants.
pub(crate) const SAMPLE: usize = 64 << 10;

/// The media type and whether the file is text, from its first bytes and then from its name.
pub(crate) fn identify(name: &Path, start: &[u8]) -> (&'static str, bool) {
    let extension = name.extension().and_then(|extension| extension.to_str()).unwrap_or_default().to_ascii_lowercase();
    let found = infer::get(start).filter(|found| found.matcher_type() != infer::MatcherType::Text);
    // Short signatures such as `BM` and `MZ` also begin ordinary text, but a PDF or RTF file may be all ASCII.
    let is_document = found.is_some_and(|found| matches!(found.extension(), "pdf" | "rtf" | "ps"));
    if is_text(start) && !is_document {
        return (text_type(&extension), true);
    }
    (found.map_or("application/octet-stream", |found| found.mime_type()), false)
}

fn is_text(start: &[u8]) -> bool {
    let whole = if start.len() < SAMPLE { start } else { &start[..crate::logs::whole_characters(start)] };
    std::str::from_utf8(whole).is_ok() && !whole.iter().any(|byte| matches!(byte, 0..=6 | 14..=25))
}

fn text_type(extension: &str) -> &'static str {
    match extension {
        "css" => "text/css",
        "csv" => "text/csv",
        "htm" | "html" => "text/html",
        "cjs" | "js" | "mjs" => "text/javascript",
        "json" => "application/json",
        "jsonl" | "ndjson" => "application/jsonl",
        "markdown" | "md" => "text/markdown",
        "py" => "text/x-python",
        "sh" => "text/x-shellscript",
        "svg" => "image/svg+xml",
        "toml" => "application/toml",
        "tsv" => "text/tab-separated-values",
        "xml" => "application/xml",
        "yaml" | "yml" => "application/yaml",
        _ => "text/plain",
    }
}
