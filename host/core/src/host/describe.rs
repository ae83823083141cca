//! What a handler says of itself: its description, and the schemas of its input and its result.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::policy::granted::GrantedPath;
use crate::runtime::watch::Snapshot;
use crate::{Error, ErrorKind, Host, Json, Language, Policy, Request, Secret, Style, blocking, lock};

const MAX_KEPT: usize = 4096;
/// The limit on a description and its schemas together.
const MAX_BYTES: u64 = 256 << 10;
/// A handler that does not load is tried again after this long, as the cause may lie outside its files.
const FAILURE_KEPT: Duration = Duration::from_secs(30);
/// How much of a source may hold its opening comment.
const OPENING_BYTES: usize = 16 << 10;
const LICENCE_STARTS: [&str; 3] = ["Copyright ", "SPDX-", "Licensed "];
/// How the lines of a comment start that are meant for a tool.
#[rustfmt::skip]
const DIRECTIVES: [&str; 14] = [
    "-*-", "coding:", "coding=", "flake8:", "mypy:", "pylint:", "pyright:", "ruff:", "type: ignore", "shellcheck ",
    "@ts-", "/ <reference", "biome-ignore", "eslint",
];

/// A handler as [`Host::describe`] gives it. All of it is the handler's own text, and so is untrusted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct HandlerDescription {
    /// The request's name, or else that of its folder or file.
    pub name: String,
    /// The docstring or comment at the top of its source, and then that of its function.
    pub description: Option<String>,
    /// The JSON Schema of its input, if it declares one.
    pub input_schema: Option<Json>,
    /// The JSON Schema of its result, if it declares one. Results are not checked against it.
    pub output_schema: Option<Json>,
    /// What could not be described, one sentence each.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

/// All that a description depends on.
#[derive(PartialEq)]
struct Basis {
    source: Bytes,
    snapshot: Option<Arc<Snapshot>>,
    options: (Option<Style>, Option<String>, Option<String>),
    packages: Vec<String>,
    policy: Arc<Policy>,
}

struct Kept {
    basis: Basis,
    found: Result<HandlerDescription, Error>,
    at: Instant,
}

/// A tenant, and the path of a handler.
type Key = (Option<String>, PathBuf);

#[derive(Default)]
pub(super) struct Descriptions(Mutex<HashMap<Key, Kept>>);

impl HandlerDescription {
    /// What can be said of a handler without loading it: its name, and the comment at the top of its source.
    pub fn unloaded(request: &Request) -> Self {
        let opening = &request.source[..request.source.len().min(OPENING_BYTES)];
        let comment = (request.language != Language::Wasm).then(|| opening_comment(&String::from_utf8_lossy(opening)));
        let name = request.display_name().unwrap_or("handler").into();
        Self { name, description: comment.filter(|text| !text.is_empty()), ..Self::default() }
    }
}

impl Host {
    /// Loads a handler in a sandbox, and describes it without calling it.
    ///
    /// Loading runs its top-level code, so that gets no network, can write to no granted folder, and has placeholders
    /// for secrets. The answer for a file or folder is remembered until that changes.
    pub async fn describe(&self, mut request: Request) -> Result<HandlerDescription, Error> {
        let unloaded = HandlerDescription::unloaded(&request);
        if request.language.interpreter().is_none() {
            return Ok(unloaded);
        }
        let policy = request.policy.clone().unwrap_or_else(|| self.1.policy.clone());
        let (host, folder) = (self.clone(), request.folder.clone());
        let (policy, snapshot) = blocking(move || {
            let folder = folder.and_then(|folder| GrantedPath::existing(&folder, false));
            Ok((Arc::new(without_effects(&policy)), folder.map(|folder| host.0.watcher.snapshot(&folder))))
        })
        .await?;
        let options = (request.style, request.entry.clone(), request.name.clone());
        let (source, packages) = (request.source.clone(), request.packages.clone());
        let basis = Basis { source, snapshot, options, packages, policy: policy.clone() };
        let path = request.path.clone().filter(|_| request.modules.is_empty());
        let path = path.map(|path| (self.tenant().map(str::to_owned), path));
        if let Some(found) = path.as_ref().and_then(|path| self.0.descriptions.get(path, &basis)) {
            return found;
        }

        (request.policy, request.describe, request.script) = (Some(policy), true, false);
        (request.input, request.reuse, request.output_dir, request.return_files) = (None, None, None, false);
        let mut outcome = self.run(request).await;
        let warnings = std::mem::take(&mut outcome.warnings);
        let found = outcome.into_result().and_then(|json| json.parse::<HandlerDescription>()).map(|found| {
            let description = match (unloaded.description, found.description) {
                (Some(top), Some(own)) if !top.contains(&own) => Some(format!("{top}\n\n{own}")),
                (top, own) => top.or(own),
            };
            HandlerDescription { name: unloaded.name, description, warnings, ..found }
        });
        let is_own =
            |error: &Error| !matches!(error.kind, ErrorKind::Overloaded | ErrorKind::Cancelled | ErrorKind::Denied);
        if let Some(path) = path.filter(|_| found.as_ref().err().is_none_or(is_own)) {
            self.0.descriptions.keep(path, Kept { basis, found: found.clone(), at: Instant::now() });
        }
        found
    }
}

impl Descriptions {
    fn get(&self, path: &Key, basis: &Basis) -> Option<Result<HandlerDescription, Error>> {
        let holds = |kept: &&Kept| kept.basis == *basis && (kept.found.is_ok() || kept.at.elapsed() < FAILURE_KEPT);
        lock(&self.0).get(path).filter(holds).map(|kept| kept.found.clone())
    }

    fn keep(&self, path: Key, kept: Kept) {
        let mut all = lock(&self.0);
        if all.len() >= MAX_KEPT {
            all.clear();
        }
        all.insert(path, kept);
    }
}

/// It blocks.
fn without_effects(policy: &Policy) -> Policy {
    let mut policy = policy.clone();
    let writable = std::mem::take(&mut policy.grants.write).into_iter().chain(policy.workspace.take());
    policy.grants.read.extend(writable.filter(|folder| folder.exists()));
    policy.grants.net.clear();
    for secret in policy.secrets.values_mut() {
        *secret = Secret::new("secret-placeholder");
    }
    (policy.keep, policy.limits.max_output) = (false, MAX_BYTES);
    policy
}

/// The docstring or comment at the top of a source.
fn opening_comment(source: &str) -> String {
    let source = source.trim_start_matches('\u{FEFF}');
    let source =
        source.strip_prefix("#!").map_or(source, |rest| rest.split_once('\n').unwrap_or_default().1).trim_start();
    // The block that lists packages may come before the description or right after it.
    let around_block =
        [("# /// script", "# ///"), ("// /// script", "// ///")].into_iter().find_map(|(open, close)| {
            let (before, rest) = source.split_once(open)?;
            Some(format!("{before}\n{}", rest.split_once(close)?.1))
        });
    let source = around_block.as_deref().unwrap_or(source).trim_start();
    let lines: Vec<_> = match source.strip_prefix("/*").and_then(|rest| rest.split_once("*/")) {
        Some((block, _)) => block.lines().map(|line| line.trim().trim_start_matches('*').trim()).collect(),
        None => {
            source.lines().map_while(|line| line.strip_prefix('#').or(line.strip_prefix("//"))).map(str::trim).collect()
        }
    };
    let starts_with_any = |line: &str, starts: &[&str]| starts.iter().any(|start| line.starts_with(start));
    let is_licence = lines.iter().any(|line| starts_with_any(line, &LICENCE_STARTS));
    let prose = Vec::from_iter(lines.into_iter().filter(|line| !is_licence && !starts_with_any(line, &DIRECTIVES)));
    format!("{}\n\n{}", prose.join("\n").trim(), docstring(source).unwrap_or_default()).trim().into()
}

/// That of a Python module, which may follow comments.
fn docstring(mut source: &str) -> Option<String> {
    while source.starts_with('#') {
        source = source.split_once('\n')?.1.trim_start();
    }
    let source = source.strip_prefix('r').unwrap_or(source);
    let (text, _) = [r#"""""#, "'''"].into_iter().find_map(|quotes| source.strip_prefix(quotes)?.split_once(quotes))?;
    Some(Vec::from_iter(text.trim().lines().map(str::trim_end)).join("\n"))
}

#[cfg(test)]
mod tests {
    use super::opening_comment;

    #[test]
    fn an_opening_comment_is_what_was_written_for_readers() {
        for (source, expected) in [
            ("# -*- coding: utf-8 -*-\n'''Bills.'''", "Bills."),
            ("# Copyright 2024 Acme\n# All rights reserved.\n\n'''Bills.'''", "Bills."),
            ("#!/bin/python\n# Bills.\n'''Monthly.'''", "Bills.\n\nMonthly."),
            ("r'''\r\nBills.\r\n\r\n* one\r\n    more\r\n'''", "Bills.\n\n* one\n    more"),
            ("// @ts-check\n// Bills.\nrun()", "Bills."),
            ("/* eslint-disable no-console */\nrun()", ""),
            ("/**\n * Bills.\n */", "Bills."),
            ("text = '''Bills.'''", ""),
        ] {
            assert_eq!(opening_comment(source), expected, "{source}");
        }
    }
}
