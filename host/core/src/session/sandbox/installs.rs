//! Answers `pip install` and `npm install` from inside a sandbox. `wrappers/session/install.sh` is the other side.

use std::collections::VecDeque;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use handler_wrappers::SESSION_INSTALL_SHIM;
use rustix::fs::{CWD, Mode, OFlags};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;

use super::inside::{Inside, Variables, prepend};
use crate::{Error, Hint, Language, Remedy, decode_text};

/// The longest request, and the longest file of requirements.
const MAX_LENGTH: usize = 64 << 10;
const KEPT_ANSWERS: usize = 32;
/// A project's own `npm install` must stay what it is, so only the `!` lines of cells get that shim.
const SHIMS: [(&str, &[&str]); 2] = [("bin", &["pip", "pip3"]), ("cell-bin", &["pip", "pip3", "npm"])];
/// Options that change nothing here.
#[rustfmt::skip]
const IGNORED: &[&str] = &[
    "--quiet", "--upgrade", "--verbose", "--no-cache-dir", "--no-input", "--disable-pip-version-check", "--system",
    "--break-system-packages", "--no-warn-script-location", "--root-user-action", "--progress-bar", "--prefer-binary",
    "--save", "--save-dev", "--save-exact", "--no-save", "--silent", "--global", "--no-audit", "--no-fund",
];
const IGNORED_LETTERS: &str = "qUvSDEgs";

impl Inside {
    pub(super) async fn offer_installs(self: &Arc<Self>, env: &mut Variables) -> Result<(), Error> {
        let ([work, ..], support) = (self.program.folders(), self.sandbox.support_dir());
        let fifo = work.with_file_name("installs");
        let python = self.interpreter(Language::Python).ok().map(|python| python.program.clone());
        let (own_fifo, (sender, opened)) = (fifo.clone(), tokio::sync::oneshot::channel());
        self.add_files(move |support| {
            write_shims(support, python.as_deref())?;
            // The tree can write beside it, so no link is followed, and nothing but a FIFO is read.
            let _ = rustix::fs::mkfifoat(CWD, &own_fifo, Mode::RUSR | Mode::WUSR);
            let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            drop(sender.send(rustix::fs::open(&own_fifo, flags, Mode::empty())?));
            Ok(())
        })
        .await?;
        let requests = opened.await.map_err(io::Error::other).and_then(pipe::Receiver::from_owned_fd);
        let requests = requests.map_err(|why| Error::unavailable(format!("cannot open {}: {why}", fifo.display())))?;
        let inside = self.clone();
        tokio::spawn(async move { inside.ended.run_until_cancelled(inside.answer_installs(requests)).await });
        env.insert("HANDLER_INSTALLS".into(), fifo.into());
        env.insert("HANDLER_CELL_BIN".into(), support.join(SHIMS[1].0).into());
        prepend(env, "PATH", [support.join(SHIMS[0].0)]);
        Ok(())
    }

    async fn answer_installs(self: &Arc<Self>, requests: pipe::Receiver) {
        let (mut requests, mut answered) = (BufReader::new(requests), VecDeque::new());
        loop {
            let mut line = Vec::new();
            if (&mut requests).take(MAX_LENGTH as u64).read_until(b'\n', &mut line).await.unwrap_or(0) == 0 {
                return;
            }
            let line = String::from_utf8_lossy(&line);
            let words = Vec::from_iter(line.trim_end_matches('\n').split('\t'));
            let (Some(Ok(number)), [_, tool, folder, arguments @ ..]) =
                (words.first().map(|it| it.parse::<u64>()), &words[..])
            else {
                // The tree may be writing noise, which must not keep the host busy.
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
                continue;
            };
            let installed = match line.ends_with('\n') {
                true => self.install_for(tool, Path::new(folder), arguments).await,
                false => Err(Error::invalid_request("the command is too long")),
            };
            let installed = installed.map_err(|mut error| {
                error.word_hint(for_terminal);
                error
            });
            let answer = self.masker.mask(&match installed {
                Ok(said) => format!("0\n{said}\n"),
                Err(Error { message, hint: Some(hint), .. }) => format!("1\nerror: {message}\nhint: {hint}\n"),
                Err(error) => format!("1\nerror: {}\n", error.message),
            });
            answered.push_back(number);
            let old = if answered.len() > KEPT_ANSWERS { answered.pop_front() } else { None };
            let write = move |support: &Path| {
                let path = |name: String| support.join("installs").join(name);
                old.map(|old| fs::remove_file(path(old.to_string())));
                fs::write(path("new".into()), answer)
                    .and_then(|()| fs::rename(path("new".into()), path(number.to_string())))
            };
            if let Err(error) = self.add_files(write).await {
                tracing::warn!(sandbox = self.name, cause = error.message, "an install was not answered");
            }
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    }

    async fn install_for(self: &Arc<Self>, tool: &str, folder: &Path, arguments: &[&str]) -> Result<String, Error> {
        let is_its = |it: &Language| it.interpreter().is_some_and(|it| it.packages.usual_installer == tool);
        let language =
            Language::interpreted().find(is_its).ok_or_else(|| Error::invalid_request("no such installer"))?;
        let (mut names, mut arguments) = (Vec::new(), arguments.iter().copied());
        while let Some(word) = arguments.next() {
            let (option, value) = word.split_once('=').map_or((word, None), |(option, value)| (option, Some(value)));
            let is_ignored_letter = |letter| IGNORED_LETTERS.contains(letter);
            match option {
                _ if !word.starts_with('-') => names.push(word.to_owned()),
                "--root-user-action" | "--progress-bar" if value.is_none() => drop(arguments.next()),
                _ if IGNORED.contains(&option) || option[1..].chars().all(is_ignored_letter) => {}
                _ if option == "--requirement" || option[1..].trim_start_matches(is_ignored_letter) == "r" => {
                    let file = value.or_else(|| arguments.next()).unwrap_or_default();
                    names.extend(self.requirements_in(&folder.join(file)).await?);
                }
                _ => {
                    return Err(Error::invalid_request(format!("the option {option} is not supported"))
                        .with_hint("the host installs from its own registry, and takes only names and versions"));
                }
            }
        }
        if names.is_empty() {
            return Err(Error::invalid_request("neither the command nor its files name a package"));
        }
        let set = self.install(language, &names).await?;
        let sign = language.require_interpreter()?.packages.pin_sign;
        let mut said = String::from("Successfully installed");
        for requirement in names.iter().filter_map(|text| crate::language::Requirement::parse(language, text).ok()) {
            let version = set.as_ref().and_then(|set| set.resolved().get(&requirement.name));
            said.extend(version.map(|version| format!(" {}{sign}{version}", requirement.name)));
        }
        said.extend(set.iter().flat_map(|set| set.warnings()).map(|warning| format!("\nwarning: {warning}")));
        Ok(said)
    }

    async fn requirements_in(self: &Arc<Self>, file: &Path) -> Result<Vec<String>, Error> {
        let (mut reader, mut bytes) = (self.read_file(file).await?, Vec::new());
        let unfit = |why: &str| Error::invalid_request(format!("{} is {why}", file.display()));
        while let Some(more) = reader.next().await? {
            bytes.extend(more);
            if bytes.len() > MAX_LENGTH {
                return Err(unfit("longer than 64 KiB"));
            }
        }
        let text = decode_text(bytes).map_err(|why| unfit(&why))?;
        let lines = text.split(['\r', '\n']).filter_map(|line| line.split('#').next()).map(str::trim);
        Ok(lines.filter(|line| !line.is_empty()).map(str::to_owned).collect())
    }
}

/// Whoever reads it can change nothing but their own command.
fn for_terminal(hint: &Hint) -> String {
    hint.sentence(hint.remedies.iter().filter_map(|remedy| match remedy {
        Remedy::Advice(text) => Some(text.clone()),
        Remedy::Set { key, to } => Some(format!("have the operator set the `{key}` setting to {to}")),
        Remedy::Build => Some("have the operator turn on the `build` setting".into()),
        _ => None,
    }))
}

fn write_shims(support: &Path, python: Option<&Path>) -> io::Result<()> {
    let write = |path: &Path, text: &str| {
        fs::write(path, text).and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o700)))
    };
    fs::create_dir_all(support.join("installs"))?;
    for (folder, names) in SHIMS {
        fs::create_dir_all(support.join(folder))?;
        names.iter().try_for_each(|name| write(&support.join(folder).join(name), SESSION_INSTALL_SHIM))?;
    }
    // People write `python`, and some systems have only `python3`.
    if python.is_some_and(|python| !python.with_file_name("python").exists()) {
        write(&support.join(SHIMS[0].0).join("python"), "#!/bin/sh\nexec python3 \"$@\"\n")?;
    }
    Ok(())
}
