"""Reads a file or a folder into the fields of a request, for a server that cannot see it."""

from __future__ import annotations

import base64
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._outcome import invalid

LANGUAGES = {
    "py": "python",
    **dict.fromkeys(["js", "mjs", "cjs"], "node"),
    **dict.fromkeys(["ts", "mts", "cts"], "typescript"),
    "sh": "shell",
    "wasm": "wasm",
}
ALIASES = {**LANGUAGES, "python3": "python", "javascript": "node", "nodejs": "node", "bash": "shell"}
LEFT_OUT = ("__pycache__", "node_modules")
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def from_bytes(contents: bytes, language: str, name: object) -> dict[str, Any]:
    is_plugin = _canonical(language) == "wasm"
    return {"language": language, "source": base64.b64encode(contents).decode() if is_plugin else _text(contents, name)}


def from_path(path: Path, language: str | None, has_modules: bool) -> dict[str, Any]:
    try:
        if not path.is_dir():
            return _from_file(path, language)
        if has_modules:
            raise invalid("a folder takes no `modules`", "put those files in the folder")
        return _from_folder(path, language)
    except OSError as why:
        raise invalid(f"cannot read {why.filename or path}: {why.strerror}") from None


def _canonical(language: str) -> str:
    return ALIASES.get(language.lower(), language.lower())


def _from_file(path: Path, language: str | None) -> dict[str, Any]:
    contents = _read(path)
    language = language or LANGUAGES.get(path.suffix[1:].lower())
    if language is None:
        raise invalid(f"cannot tell the language of {path} from its name", "set `language`")
    return from_bytes(contents, language, path)


def _from_folder(folder: Path, language: str | None) -> dict[str, Any]:
    names = [f"handler.{end}" for end, its in LANGUAGES.items() if language is None or its == _canonical(language)]
    found = [name for name in names if (folder / name).exists()]
    if not found:
        raise invalid(f"the folder {folder} has no handler.* file" + (f" in {language}" if language else ""))
    if len(found) > 1:
        raise invalid(f"the handler in {folder} could be {found[0]} or {found[1]}", "rename one, or set `language`")
    main, root = folder / found[0], folder.resolve()
    _follow(main, root)
    fields = _from_file(main, language)
    # A plugin can read no file beside it.
    if main.suffix != ".wasm":
        others = (path for path in _walk(folder, [root]) if path != main)
        fields["modules"] = {path.relative_to(folder).as_posix(): _text(_read(path), path) for path in others}
    return fields


def _walk(folder: Path, above: list[Path]) -> Iterator[Path]:
    """`above` has the real path of each folder from the handler's own down to this one."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in LEFT_OUT:
            continue
        if not path.is_dir():
            _follow(path, above[0])
            yield path
        elif not any((path / marker).exists() for marker in ENVIRONMENT_MARKERS):
            real = _follow(path, above[0])
            if real in above:
                raise invalid(f"the link {path} leads to a folder that holds it")
            yield from _walk(path, [*above, real])


def _follow(path: Path, root: Path) -> Path:
    # For a link to itself, `resolve` would not raise OSError on every Python.
    path.stat()
    real = path.resolve()
    if not real.is_relative_to(root):
        raise invalid(f"the link {path} leads out of the handler's folder")
    return real


def _read(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):
        raise invalid(f"{path} is not a regular file")
    return path.read_bytes()


def _text(contents: bytes, name: object) -> str:
    try:
        return contents.decode()
    except UnicodeDecodeError:
        raise invalid(f"{name} is not UTF-8 text", "send other data in `files`") from None
