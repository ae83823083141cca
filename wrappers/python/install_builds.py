"""Installs packages that have no wheel. pip only downloads each one's source, and the host builds it in a sandbox.

The wheel then lies in a folder that pip looks in, and pip starts again.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import re
import shutil
import socket
from typing import Any, NamedTuple
from urllib.parse import quote

from install_contents import distributions
from install_tools import (
    FETCHED_PIP,
    HASH_MISMATCH,
    NEEDS_BUILD,
    NO_INSTALLER,
    SOURCES,
    WRONG_HASH,
    Order,
    Pin,
    Pip,
    Uv,
    fail,
    find_pip,
    know_the_registry,
    normalize,
)

_HOST = 3
_MAX_BUILDS = 50
# A build says what it needs in its settings, and may then ask for more.
_MAX_ROUNDS = 3
_FROM_REGISTRY = re.compile(r"[A-Za-z0-9][\w .,*+<>=!~()\[\];'\"-]*", re.ASCII)
_ARCHIVE = re.compile(r"\.(whl|zip|tar|t[gbxl]z|gz|bz2|xz|lz|lzma|zst)\s*(;|\[|$)", re.IGNORECASE)


def use_uvs_registry() -> None:
    """pip would fetch a stranger's package of the same name, if only uv knows the registry."""
    if know_the_registry() != (False, True):
        return
    named = [os.environ.pop(name, "") for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")]
    if know_the_registry()[1]:
        fail("builds use pip, and the settings name a registry for uv but none for pip: set PIP_INDEX_URL")
    # uv takes `name=URL` too.
    os.environ["PIP_INDEX_URL"] = os.environ["UV_DEFAULT_INDEX"] = re.sub(r"^[\w.-]+=", "", named[0] or named[1])


class _Built(NamedTuple):
    wheel: str
    digest: str
    source_hashes: frozenset[str]


def _digest(path: str, algorithm: str) -> str:
    with open(path, "rb") as file:
        return hashlib.new(algorithm, file.read()).hexdigest()


class Builder(Pip):
    def __init__(self, work: str) -> None:
        super().__init__(work, None)
        if find_pip() is None:
            if shutil.which("uv") is None or know_the_registry() == (True, False):
                fail("builds need pip, which this Python lacks", NO_INSTALLER)
            os.environ[FETCHED_PIP] = self.new_folder()
            Uv(work, None).install(Order(["pip"]), os.environ[FETCHED_PIP])
        use_uvs_registry()
        self._host = socket.socket(fileno=_HOST).makefile("rw", encoding="utf-8")
        self._wheels = self.new_folder()
        self._sources: set[str] = set()
        self._built: list[_Built] = []

    def install(self, order: Order, folder: str) -> None:
        while True:
            pins = [self._with_own_wheels(pin) for pin in order.pins]
            saved, arguments = self.new_folder(), self.arguments(order._replace(pins=pins), folder)
            code, said = self.run(["--find-links", self._list_wheels(), *arguments], {SOURCES: saved})
            if code == 0:
                return
            if code != NEEDS_BUILD:
                fail(said, WRONG_HASH if HASH_MISMATCH.search(said) else 1)
            [name] = os.listdir(saved)
            [archive] = os.listdir(os.path.join(saved, name))
            self._build(name, os.path.join(saved, name, archive))

    def _with_own_wheels(self, pin: Pin) -> Pin:
        """A wheel that was built from a source with a listed hash is as good as that source."""
        own = [f"sha256:{built.digest}" for built in self._built if built.source_hashes & set(pin.hashes)]
        return pin._replace(hashes=pin.hashes + own)

    def _list_wheels(self) -> str:
        """pip prefers a link that states an allowed hash, as a registry's link to the source does."""
        page = os.path.join(self._wheels, "index.html")
        with open(page, "w", encoding="utf-8") as file:
            file.write("<!DOCTYPE html>")
            file.writelines(f'<a href="{quote(built.wheel)}#sha256={built.digest}"></a>' for built in self._built)
        return page

    def _build(self, name: str, archive: str) -> None:
        what = os.path.basename(archive)
        if what in self._sources:
            fail(f"{what} needs itself to be built, or builds a wheel that does not fit its name or this Python")
        if len(self._sources) >= _MAX_BUILDS:
            fail(f"more than {_MAX_BUILDS} packages would have to be built")
        self._sources.add(what)
        provided: list[str] = []
        tools = self.new_folder()
        for _ in range(_MAX_ROUNDS):
            out, answer = self._run_build(archive, tools, provided)
            if "needs" not in answer:
                return self._keep(name, out, archive)
            provided, tools = [*provided, *_checked(answer["needs"], what)], self.new_folder()
            self.install(Order(provided), tools)
            list(distributions(tools))  # it refuses any that came from a URL
        fail(f"the build of {what} keeps asking for more packages")

    def _run_build(self, archive: str, tools: str, provided: list[str]) -> tuple[str, dict[str, Any]]:
        """The host does not answer if the build fails."""
        out, found = os.path.join(self.new_folder(), "out"), importlib.util.find_spec("pip")
        pip = find_pip() or [os.path.dirname(os.path.dirname(found.origin or "")) if found else ""]
        task = {"archive": archive, "tools": tools, "provided": provided, "pip": pip}
        read = [os.path.dirname(archive), tools, *filter(None, [os.environ.get(FETCHED_PIP)])]
        print(json.dumps({"what": os.path.basename(archive), "task": task, "read": read, "out": out}), file=self._host)
        self._host.flush()
        self._host.readline()
        try:
            with open(os.path.join(out, "answer.json"), encoding="utf-8") as file:
                return out, dict(json.load(file))
        except (OSError, ValueError, TypeError):
            fail(f"the build of {os.path.basename(archive)} ended without a wheel")

    def _keep(self, name: str, out: str, archive: str) -> None:
        wheels = [file for file in os.listdir(out) if file.endswith(".whl")]
        if [normalize(file.partition("-")[0]) for file in wheels] != [name]:
            fail(f"the build of {name} did not give one wheel of that name")
        wheel = shutil.move(os.path.join(out, wheels[0]), self._wheels)
        hashes = frozenset(f"{each}:{_digest(archive, each)}" for each in ("sha256", "sha384", "sha512"))
        self._built.append(_Built(wheels[0], _digest(wheel, "sha256"), hashes))


def _checked(needs: Any, what: str) -> list[str]:
    """These come from the package's own code, and pip would fetch a URL or read a path."""
    texts = [str(need) for need in needs] if isinstance(needs, list) else [""]
    for text in texts:
        if not _FROM_REGISTRY.fullmatch(text) or _ARCHIVE.search(text):
            fail(f"the build of {what} needs {text[:100]!r}, and only a registry's packages are accepted")
    return texts
