"""Rewrites `!command` and `%magic` lines as Python. Every line keeps its number."""

from __future__ import annotations

import re

from _handler_cell_run import parse

# The built-in through which rewritten lines reach `_handler_cell_magics`.
MAGICS = "__magics__"
_SPECIAL = re.compile(
    r"""([ \t]*)([\w(\[*][\w.,*()\[\]'" \t]*=[ \t]*)?(!!|!(?!=)|%%?(?=[^\W\d])|(?=pip3? install ))(.*)"""
)
_TOKEN = re.compile(r"""\\.?|'''|\"\"\"|['"#()\[\]{}]""")


def dedent(source: str) -> str:
    """Take the indent of the first line of code off every line that has it."""
    first = re.search(r"(?m)^([ \t]*)[^\s#]", source)
    return re.sub(f"(?m)^{first[1]}", "", source) if first and first[1] else source


class _Scanner:
    """Follows strings, brackets and backslashes, to know where a statement may start."""

    def __init__(self) -> None:
        self._quote = ""
        self._depth = 0
        self._is_continued = False

    def is_at_start(self) -> bool:
        return not (self._quote or self._depth or self._is_continued)

    def read(self, line: str) -> None:
        self._is_continued = False
        place = 0
        while match := _TOKEN.search(line, place):
            token, place = match[0], match.end()
            if token == "\\":
                self._is_continued = True
            elif self._quote:
                if token.startswith(self._quote):
                    place, self._quote = match.start() + len(self._quote), ""
            elif token == "#":
                break
            elif token[0] in "'\"":
                self._quote = token
            elif token in "([{":
                self._depth += 1
            elif token in ")]}":
                self._depth = max(0, self._depth - 1)
        if len(self._quote) == 1 and not self._is_continued:
            self._quote = ""


def _timed(target: str, code: str) -> str:
    """The code stays in its place, so that it can await and has the variables of its scope."""
    try:
        statement = parse(code, "<time>").body
        parse(code, "<time>", "eval")
    except SyntaxError:
        return f"with {MAGICS}.Timer(): {target}{code or 'pass'}"
    expression = code.encode()[: statement[0].end_col_offset].decode()  # without its comment
    return f"{target}{MAGICS}.Timer().stop(({expression}))"


def _as_python(target: str, sign: str, text: str) -> str:
    if sign in ("", "!", "!!"):
        return f"{target}{MAGICS}.command({text!r}, {bool(target) or sign == '!!'})"
    name, _, rest = text.replace("\t", " ", 1).partition(" ")
    if sign + name == "%time":
        return _timed(target, rest.strip())
    return f"{target}{MAGICS}.line({sign + name!r}, {rest.strip()!r})"


def rewrite(source: str) -> str:
    scanner, lines = _Scanner(), iter(source.split("\n"))
    rewritten = []
    for line in lines:
        special = _SPECIAL.fullmatch(line) if scanner.is_at_start() else None
        if special is None:
            scanner.read(line)
            rewritten.append(line)
            continue
        indent, target, sign, text = special.groups("")
        padding = ""
        while text.endswith("\\") and (more := next(lines, None)) is not None:
            text, padding = f"{text[:-1]} {more}", padding + "\n"
        rewritten.append(indent + _as_python(target, sign, text) + padding)
    return "\n".join(rewritten)
