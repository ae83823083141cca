"""Finds the binary, and starts a private host."""

from __future__ import annotations

import contextlib
import csv
import os
import shutil
import socket
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from ._outcome import HandlerError, failed
from ._request import StrPath, as_list

# A session may take 4.5 s to stop.
EXIT_SECONDS = 10

# A child that was forked in the middle of a start would hold the host's ends of the socket and the pipes open, and
# might find a module half imported. It is reentrant, as under gevent the start itself calls `os.fork`.
_starting = threading.RLock()
os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


def packaged_binary() -> str | None:
    """The binary from this package's wheel, by the installer's record of where it went."""
    site = Path(__file__).parent.parent
    for record in site.glob("handler_host-*.dist-info/RECORD"):
        for row in csv.reader(record.read_text("utf-8").splitlines()):
            if row and row[0].endswith("bin/handler"):
                # With --target, pip records a path above that folder, and then moves the file.
                recorded = [site / row[0]] if site.name in ("site-packages", "dist-packages") else []
                return next((str(path) for path in [site / "bin/handler", *recorded] if path.is_file()), None)
    return None


class PrivateHost:
    """How to start a host. One that replaces a dead host gets the same folder and environment."""

    def __init__(self, binary: StrPath | None, args: Sequence[StrPath]) -> None:
        self._binary = None if binary is None else os.fspath(binary)
        self._args = [os.fspath(arg) for arg in as_list("args", args)]
        self._env = dict(os.environ)
        self._folder = ""
        with contextlib.suppress(FileNotFoundError):
            self._folder = os.getcwd()

    def __str__(self) -> str:
        return "private"

    def open(self) -> tuple[socket.socket, HostProcess]:
        with _starting:
            binary = self._binary or packaged_binary() or shutil.which("handler", path=self._env.get("PATH"))
            if binary is None:
                hint = "install the wheel for this platform, or pass `binary`, or pass a server's `url` and `token`"
                raise failed("unavailable", "the `handler` binary is neither in this package nor on PATH", hint=hint)
            ours, theirs = socket.socketpair()
            try:
                process = subprocess.Popen(
                    [binary, "serve", "--private", *self._args],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    cwd=self._folder if os.path.isdir(self._folder) else None,
                    env=self._env,
                    start_new_session=True,
                )
            except (OSError, ValueError) as why:
                ours.close()
                raise failed("unavailable", f"cannot start {binary}: {why}") from None
            finally:
                theirs.close()
        return ours, HostProcess(binary, process)


class HostProcess:
    def __init__(self, binary: str, process: subprocess.Popen[bytes]) -> None:
        assert process.stderr is not None
        self._binary, self._process, self._stderr = binary, process, process.stderr

    def reap(self, was_ready: bool) -> HandlerError:
        """Waits for a host whose socket has closed, and says how it ended."""
        try:
            code = self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            code = self._process.wait()
        said = b""
        # Not up to the pipe's end, as a child of the host may still hold it.
        with self._stderr, contextlib.suppress(BlockingIOError):
            os.set_blocking(self._stderr.fileno(), False)
            said = os.read(self._stderr.fileno(), 8192).strip()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        quoted = f": {said.decode(errors='replace')}" if said else ""
        if was_ready:
            return failed("unavailable", f"the private host {how}{quoted}", retryable=True, started=True)
        if b"unexpected argument '--private'" in said:
            message = f"{self._binary} is too old for this client, as it does not know --private"
            return failed("unavailable", message, hint="upgrade it, or pass a newer one as `binary`")
        return failed("unavailable", f"{self._binary} {how} before it was ready{quoted}", retryable=code < 0)

    def disown(self) -> None:
        """For a forked child. The poll finds that the host is not its own, so Popen does not warn about it."""
        self._process.poll()
