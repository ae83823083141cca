//! Turns a terminal's output into the text that a person would see.
//!
//! The main screen is one string with a cursor, and has no width: a long line stays one line, and nothing that has
//! been printed scrolls away or is cleared. Only a full-screen program's own screen is emulated in full.

use avt::ansi::{DecMode, EdScope, ElScope, Function};

use super::calls::Size;

/// How far from the end the cursor can go. It bounds the cost of each edit.
const EDITABLE: usize = 32 << 10;

pub(super) struct Text {
    parser: avt::Parser,
    page: Page,
    size: Size,
    /// A full-screen program's screen, and whether it has changed since it was last taken.
    screen: Option<(Box<avt::Terminal>, bool)>,
    limit: usize,
    /// The start of a text that has outgrown the limit, and how many characters were dropped after it.
    head: Option<(String, usize)>,
}

impl Text {
    pub(super) fn new(limit: usize) -> Self {
        Self { parser: avt::Parser::new(), page: Page::default(), size: Size::INITIAL, screen: None, limit, head: None }
    }

    pub(super) fn push(&mut self, output: &str) {
        for function in self.parser.feed(output) {
            let switches = |modes: &[DecMode]| {
                modes.iter().any(|mode| matches!(mode, DecMode::AltScreenBuffer | DecMode::SaveCursorAltScreenBuffer))
            };
            match (&function, &mut self.screen) {
                (Function::Decset(modes), None) if switches(modes.as_slice()) => {
                    let screen = avt::Terminal::new(self.size.cols.into(), self.size.rows.into());
                    self.screen = screen.ok().map(|screen| (Box::new(screen), false));
                }
                (Function::Decrst(modes), Some(_)) if switches(modes.as_slice()) => self.screen = None,
                (_, Some((screen, changed))) => {
                    screen.execute(function);
                    *changed = true;
                }
                (_, None) => self.page.apply(&function),
            }
        }
        if self.page.text.len() > 6 * self.limit + 4 * EDITABLE {
            self.drop_middle();
        }
    }

    /// Recovers from a command that left an escape sequence open, or died on its own screen.
    pub(super) fn end_command(&mut self) {
        self.parser = avt::Parser::new();
        if let Some(screen) = self.take_screen() {
            self.page.add_lines(&screen);
        }
        self.screen = None;
        self.page.cursor = self.page.text.len();
        self.page.floor = self.page.cursor;
        self.page.last_printed = None;
    }

    pub(super) fn resize(&mut self, size: Size) {
        self.size = size;
        if let Some((screen, _)) = &mut self.screen {
            screen.resize(size.cols.into(), size.rows.into());
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.page.text.is_empty() && !matches!(self.screen, Some((_, true)))
    }

    /// The last character printed, other than a space, if its line is unfinished.
    pub(super) fn unfinished_line_ends_with(&self) -> Option<char> {
        self.page.last_printed
    }

    /// Removes the text so far, and says whether its middle was cut.
    pub(super) fn take(&mut self) -> (String, bool) {
        let last_printed = self.page.last_printed;
        if let Some(screen) = self.take_screen() {
            self.page.add_lines(&screen);
        }
        let text = std::mem::replace(&mut self.page, Page { last_printed, ..Page::default() }).text;
        let (mut head, dropped) = match self.head.take() {
            Some(head) => head,
            None if text.len() <= self.limit || text.chars().count() <= self.limit => return (text, false),
            None => (String::new(), 0),
        };
        // The notice counts towards the limit.
        let half = (self.limit - 64) / 2;
        head.push_str(&text);
        let (head_end, tail_start) = (after_chars(&head, half), before_chars(&head, half));
        let cut = dropped + head[head_end..tail_start].chars().count();
        (format!("{}\n[... {cut} characters cut ...]\n{}", &head[..head_end], &head[tail_start..]), true)
    }

    fn take_screen(&mut self) -> Option<String> {
        let (screen, changed) = self.screen.as_mut()?;
        let rows = std::mem::take(changed).then(|| screen.screen().text())?;
        Some(rows.iter().map(|row| row.trim_end()).collect::<Vec<_>>().join("\n").trim_end().to_owned())
    }

    fn drop_middle(&mut self) {
        let text = &mut self.page.text;
        // Half the limit in characters takes at most twice the limit in bytes.
        let keep_from = text.floor_char_boundary(text.len() - 2 * self.limit - EDITABLE);
        let from = if self.head.is_some() { 0 } else { after_chars(text, self.limit / 2) };
        let (_, dropped) = self.head.get_or_insert_with(|| (text[..from].to_owned(), 0));
        *dropped += text[from..keep_from].chars().count();
        text.drain(..keep_from);
        self.page.cursor = self.page.cursor.saturating_sub(keep_from);
        self.page.floor = self.page.floor.saturating_sub(keep_from);
    }
}

/// One line of output, without its line end, as a person would see it.
pub(super) fn plain_line(line: &[u8]) -> std::borrow::Cow<'_, str> {
    let line = String::from_utf8_lossy(line.trim_ascii_end());
    if !line.bytes().any(|byte| byte.is_ascii_control() && byte != b'\t') {
        return line;
    }
    let mut page = Page::default();
    avt::Parser::new().feed(&line).for_each(|function| page.apply(&function));
    page.text.trim_ascii_end().trim_start_matches('\n').replace('\n', " ").into()
}

fn after_chars(text: &str, count: usize) -> usize {
    text.char_indices().nth(count).map_or(text.len(), |(at, _)| at)
}

fn before_chars(text: &str, count: usize) -> usize {
    text.char_indices().rev().take(count).last().map_or(text.len(), |(at, _)| at)
}

#[derive(Default)]
struct Page {
    text: String,
    cursor: usize,
    /// What lies before this belongs to an earlier command, and stays as it is.
    floor: usize,
    last_printed: Option<char>,
}

impl Page {
    fn apply(&mut self, function: &Function<'_>) {
        let count = |given: &u16| usize::from((*given).clamp(1, Size::MAX_SIDE));
        match function {
            Function::Print(text) => self.print(text),
            Function::Cr => self.cursor = self.line_start(self.cursor),
            Function::Lf | Function::Nel => self.next_line(),
            Function::Ht if self.cursor == self.line_end() => self.print("\t"),
            Function::Ht => self.go_to_column(self.column() / 8 * 8 + 8),
            Function::Bs => self.go_left(1),
            Function::Cub(columns) => self.go_left(count(columns)),
            Function::Cuf(columns) => self.go_right(count(columns)),
            Function::Cha(column) => self.go_to_column(count(column) - 1),
            Function::Cuu(lines) => self.go_up(count(lines), self.column()),
            Function::Cpl(lines) => self.go_up(count(lines), 0),
            Function::Ri => self.go_up(1, self.column()),
            Function::Cud(lines) => self.go_down(count(lines), self.column()),
            Function::Cnl(lines) => self.go_down(count(lines), 0),
            // A page has no fixed rows, so whatever is drawn at one begins a new line.
            Function::Cup(_, column) => {
                self.add_lines("");
                self.go_to_column(count(column) - 1);
            }
            Function::El(ElScope::ToRight) => self.text.replace_range(self.cursor..self.line_end(), ""),
            Function::El(ElScope::All) => {
                let (start, end) = (self.line_start(self.cursor), self.line_end());
                self.text.replace_range(start..end, "");
                self.cursor = start;
            }
            Function::El(ElScope::ToLeft) => {
                let column = self.column();
                self.cursor = self.line_start(self.cursor);
                self.print(&" ".repeat(column));
            }
            Function::Ed(EdScope::Below) => self.text.truncate(self.cursor),
            Function::Dch(columns) => self.text.replace_range(self.cursor..self.ahead(count(columns)), ""),
            Function::Ich(columns) => self.text.insert_str(self.cursor, &" ".repeat(count(columns))),
            Function::Ech(columns) => {
                let range = self.cursor..self.ahead(count(columns));
                let blanks = " ".repeat(self.text[range.clone()].chars().count());
                self.text.replace_range(range, &blanks);
            }
            _ => {}
        }
    }

    fn print(&mut self, text: &str) {
        if self.cursor == self.text.len() {
            self.text.push_str(text);
        } else {
            self.text.replace_range(self.cursor..self.ahead(text.chars().count()), text);
        }
        self.cursor += text.len();
        self.last_printed = text.trim_ascii_end().chars().next_back().or(self.last_printed);
    }

    /// Appends text on a line of its own.
    fn add_lines(&mut self, text: &str) {
        if !self.text.is_empty() && !self.text.ends_with('\n') {
            self.text.push('\n');
        }
        self.text.push_str(text);
        self.cursor = self.text.len();
    }

    fn next_line(&mut self) {
        let end = self.line_end();
        if end == self.text.len() {
            self.text.push('\n');
        }
        self.cursor = end + 1;
        self.last_printed = None;
    }

    fn lowest(&self) -> usize {
        self.floor.max(self.text.ceil_char_boundary(self.text.len().saturating_sub(EDITABLE))).min(self.cursor)
    }

    fn line_start(&self, at: usize) -> usize {
        let lowest = self.lowest().min(at);
        memchr::memrchr(b'\n', &self.text.as_bytes()[lowest..at]).map_or(lowest, |found| lowest + found + 1)
    }

    fn line_end(&self) -> usize {
        memchr::memchr(b'\n', &self.text.as_bytes()[self.cursor..]).map_or(self.text.len(), |at| self.cursor + at)
    }

    fn column(&self) -> usize {
        self.text[self.line_start(self.cursor)..self.cursor].chars().count()
    }

    /// The place this many characters on, or the line's end.
    fn ahead(&self, characters: usize) -> usize {
        self.cursor + after_chars(&self.text[self.cursor..self.line_end()], characters)
    }

    fn go_left(&mut self, columns: usize) {
        let start = self.line_start(self.cursor);
        self.cursor = start + before_chars(&self.text[start..self.cursor], columns);
    }

    fn go_right(&mut self, columns: usize) {
        let to = self.ahead(columns);
        let missing = columns - self.text[self.cursor..to].chars().count();
        self.text.insert_str(to, &" ".repeat(missing));
        self.cursor = to + missing;
    }

    fn go_to_column(&mut self, column: usize) {
        self.cursor = self.line_start(self.cursor);
        self.go_right(column);
    }

    fn go_up(&mut self, lines: usize, column: usize) {
        let mut start = self.line_start(self.cursor);
        for _ in 0..lines {
            if start > self.lowest() {
                start = self.line_start(start - 1);
            }
        }
        self.cursor = start;
        self.cursor = self.ahead(column);
    }

    fn go_down(&mut self, lines: usize, column: usize) {
        for _ in 0..lines {
            if self.line_end() < self.text.len() {
                self.next_line();
            }
        }
        self.cursor = self.line_start(self.cursor);
        self.cursor = self.ahead(column);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shown(output: &str) -> String {
        let mut text = Text::new(1000);
        output.chars().for_each(|character| text.push(character.encode_utf8(&mut [0; 4])));
        text.take().0
    }

    #[test]
    fn shows_what_a_person_would_see() {
        assert_eq!(shown("\x1b[1;31mred\x1b[0m\x1b]0;title\x07\tok\r\n"), "red\tok\n");
        assert_eq!(shown("10%\r50%\r100%\r\n"), "100%\n");
        assert_eq!(shown("a long bar\r\x1b[Kdone\r\n"), "done\n");
        assert_eq!(shown("a 1%\r\nb 1%\r\n\x1b[2A\x1b[2Ka 9%\r\n\x1b[2Kb 9%\r\n"), "a 9%\nb 9%\n");
        assert_eq!(shown("é界x\x08\x08y"), "éyx");
        assert_eq!(shown("kept\r\n\x1b[H\x1b[2J\x1b[3Jnew"), "kept\nnew");
        assert_eq!(shown("$\r\n\x1b[?1049h\x1b[2;3Hb\x1b[1;1Ha"), "$\na\n  b");
        assert_eq!(shown("\x1b[?1049hgone\x1b[?1049lback"), "back");
    }

    #[test]
    fn a_long_text_keeps_its_ends_and_counts_the_rest() {
        for length in [1001, 50_000, 900_000] {
            let mut text = Text::new(1000);
            text.push("first");
            (0..length - 9).for_each(|_| text.push("界"));
            text.push("last");
            let (shown, cut) = text.take();
            assert!(cut && shown.starts_with("first界") && shown.ends_with("界last") && shown.chars().count() <= 1000);
            assert!(shown.contains(&format!("[... {} characters cut", length - 936)), "{length}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_output_leaves_a_control_character(
            pieces in prop::collection::vec("[a界😀\r\n\t\x08]{0,4}|\x1b\\[[0-3]?[A-KPX@]|\x1b\\[\\?1049[hl]|\x1b|!", 0..60)
        ) {
            let mut text = Text::new(200);
            for piece in pieces {
                if piece == "!" { text.end_command() } else { text.push(&piece) }
            }
            prop_assert!(text.take().0.chars().all(|c| !c.is_control() || c == '\n' || c == '\t'));
        }
    }
}
