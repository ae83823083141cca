//! Shows a script on the terminal, and asks whether to run it.

use std::fmt::Write as _;
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};

use handler_host::workspace::ScriptLanguage;
use handler_host::{Error, ErrorKind};
use rustix::termios::{QueueSelector, tcflush};

pub(super) enum Answer {
    Yes,
    No,
    Quit,
}

/// Uses the controlling terminal, as stdin may hold the script and stdout may be a model's.
pub(super) async fn ask(language: ScriptLanguage, text: &str, how: &str) -> Result<Answer, Error> {
    let refused = |why: io::Error| {
        Error::new(ErrorKind::Denied, format!("--ask needs a terminal, and there is none to use: {why}"))
    };
    let terminal = OpenOptions::new().read(true).write(true).open("/dev/tty").map_err(refused)?;
    let lines: Vec<_> = text.strip_suffix('\n').unwrap_or(text).split('\n').collect();
    let mut listing = String::from("\n");
    for (number, line) in (1..).zip(&lines) {
        let _ = writeln!(listing, "{number:4} | {}", visible(line));
    }
    // The count tells of lines that have scrolled away.
    let (language, count, how) = (language.as_str(), lines.len(), visible(how));
    let question = format!("Run this {count}-line {language} script {how}? [y]es, [n]o, [q]uit: ");
    let asked = tokio::task::spawn_blocking(move || converse(&terminal, &listing, &question)).await;
    asked.unwrap_or_else(|why| Err(io::Error::other(why))).map_err(refused)
}

fn converse(mut terminal: &File, listing: &str, question: &str) -> io::Result<Answer> {
    terminal.write_all(listing.as_bytes())?;
    // Keys pressed before the script was shown are no answer.
    tcflush(terminal, QueueSelector::IFlush)?;
    let mut answers = BufReader::new(terminal);
    loop {
        terminal.write_all(question.as_bytes())?;
        let mut line = Vec::new();
        if answers.read_until(b'\n', &mut line)? == 0 {
            return Ok(Answer::Quit);
        }
        match &line.trim_ascii().to_ascii_lowercase()[..] {
            b"y" | b"yes" => return Ok(Answer::Yes),
            b"n" | b"no" => return Ok(Answer::No),
            b"q" | b"quit" => return Ok(Answer::Quit),
            _ => {}
        }
    }
}

/// Spells out control characters, and those that take no room or pass for a space.
fn visible(line: &str) -> String {
    let hides = |character: char| {
        // Rust escapes all that Unicode does not print, and also combining marks, which do show.
        let is_unprintable = format!("a{character}").escape_debug().nth(1) == Some('\\');
        let is_blank = matches!(character, '\u{115F}' | '\u{1160}' | '\u{3164}' | '\u{FFA0}' | '\u{FE00}'..='\u{FE0F}');
        if character.is_ascii() { character.is_control() && character != '\t' } else { is_unprintable || is_blank }
    };
    let spell =
        |character: char| if hides(character) { format!("\\u{:04x}", u32::from(character)) } else { character.into() };
    line.chars().map(spell).collect()
}
