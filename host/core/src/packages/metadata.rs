//! What a source declares: in a PEP 723 block, or for JavaScript in the same block behind `//`.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::Deserialize;

use crate::language::manifest::{Options, chosen_source};
use crate::{Error, Language, Style};

const OPENING: &str = "/// script";
const CLOSING: &str = "///";
const MAX_BLOCK: usize = 64 << 10;
static FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(OPENING));

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Block {
    dependencies: Vec<String>,
    requires_python: Option<toml::Value>,
    tool: Tools,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tools {
    uv: Option<toml::Value>,
    handler: Options<Style>,
}

/// The source's `dependencies`, unchecked.
pub(super) fn declared(language: Language, source: &[u8]) -> Result<Vec<String>, Error> {
    Ok(block(language, source)?.dependencies)
}

/// What stands under `[tool.handler]`, and the block's `requires-python`.
pub(crate) fn declared_options(language: Language, source: &[u8]) -> Result<(Options<Style>, Option<String>), Error> {
    let Block { tool, requires_python, .. } = block(language, source)?;
    Ok((tool.handler, requires_python.as_ref().and_then(toml::Value::as_str).map(str::to_owned)))
}

/// A source without a block costs one search.
fn block(language: Language, source: &[u8]) -> Result<Block, Error> {
    let Some(interpreter) = language.interpreter().filter(|_| FINDER.find(source).is_some()) else {
        return Ok(Block::default());
    };
    let sign = interpreter.comment_sign;
    let invalid = |line: usize, why: &str| Error {
        line: u32::try_from(line).ok(),
        ..Error::invalid_request(format!("the `{sign} {OPENING}` block {why}"))
    };
    let source = text_of(source);
    let mut lines = source.lines().map(|line| uncomment(line, sign)).zip(1..);
    let Some((_, start)) = lines.find(|(text, _)| *text == Some(OPENING)) else { return Ok(Block::default()) };
    let comments = lines.clone().map_while(|(text, _)| text);
    // Another kind of block may follow at once, and its end is not ours.
    let comments: Vec<_> = comments.take_while(|text| !text.starts_with("/// ")).collect();
    let end = comments.iter().rposition(|text| *text == CLOSING);
    let end = end.ok_or_else(|| invalid(start, &format!("does not end with `{sign} {CLOSING}`")))?;
    if let Some((_, line)) = lines.find(|(text, _)| *text == Some(OPENING)) {
        return Err(invalid(line, "comes twice"));
    }
    let text = comments[..end].join("\n");
    if text.len() > MAX_BLOCK {
        return Err(invalid(start, "is longer than 64 KiB"));
    }
    let block: Block = toml::from_str(&text).map_err(|why| {
        let before = &text.as_bytes()[..why.span().map_or(0, |span| span.start.min(text.len()))];
        let line = start + 1 + memchr::memchr_iter(b'\n', before).count();
        invalid(line, &format!("is not valid: {}", why.message()))
    })?;
    if let Some(key) = block.tool.uv.as_ref().and_then(toml::Value::as_table).and_then(chosen_source) {
        return Err(invalid(
            start,
            &format!("sets tool.uv.{key}, but a source cannot choose where packages come from"),
        )
        .with_hint("name the registry in the settings of uv or pip"));
    }
    Ok(block)
}

pub(super) fn has_block(comment_sign: &str, source: &[u8]) -> bool {
    text_of(source).lines().any(|line| uncomment(line, comment_sign) == Some(OPENING))
}

/// Both languages also end a line at a lone CR.
pub(super) fn text_of(source: &[u8]) -> String {
    String::from_utf8_lossy(source).replace("\r\n", "\n").replace('\r', "\n")
}

fn uncomment<'a>(line: &'a str, sign: &str) -> Option<&'a str> {
    let rest = line.trim_end().strip_prefix(sign)?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix(' ') }
}
