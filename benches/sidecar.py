"""A server of a benchmark's own on loopback, and its clients."""

import http.client
import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BINARY = Path(__file__).resolve().parents[1] / "target/release/handler"
LAYERS = {"auto": "Both layers", "landlock": "Landlock alone"}


@dataclass(frozen=True)
class Sidecar:
    pid: int
    address: str
    token: str
    scratch: Path


def peak_memory(status: str) -> int:
    """A process's peak resident set in bytes, from the text of its `/proc` status."""
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


class Client:
    """One kept-alive connection of the standard library's client."""

    def __init__(self, server: Sidecar) -> None:
        self.connection = http.client.HTTPConnection(server.address, timeout=120)
        self.headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/json"}

    def send(self, method: str, path: str, body: object = None, accept: str | None = None) -> http.client.HTTPResponse:
        headers = {**self.headers, "Accept": accept} if accept else self.headers
        self.connection.request(method, path, None if body is None else json.dumps(body).encode(), headers)
        return self.connection.getresponse()

    def run(self, body: object) -> Any:
        return json.loads(self.send("POST", "/v1/run", body).read())

    def close(self) -> None:
        self.connection.close()


class LeanClient:
    """One kept-alive socket with just enough HTTP for `/v1/run`, as a client takes its time from the server's cores."""

    def __init__(self, server: Sidecar) -> None:
        host, _, port = server.address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), timeout=120)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        lines = ["POST /v1/run HTTP/1.1", f"Host: {server.address}", f"Authorization: Bearer {server.token}"]
        self.head = "\r\n".join([*lines, "Content-Type: application/json", "Content-Length: "]).encode()

    def receive(self) -> bytes:
        if piece := self.socket.recv(65536):
            return piece
        raise ConnectionError("the server closed the connection")

    def run(self, body: object) -> Any:
        data = json.dumps(body).encode()
        self.socket.sendall(b"%b%d\r\n\r\n%b" % (self.head, len(data), data))
        received = self.receive()
        while b"\r\n\r\n" not in received:
            received += self.receive()
        head, _, answer = received.partition(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0])
        while len(answer) < length:
            answer += self.receive()
        return json.loads(answer)

    def close(self) -> None:
        self.socket.close()


@contextmanager
def serve(binary: Path, *flags: str, data: Path = Path("data"), **settings: object) -> Iterator[Sidecar]:
    """Starts a server with its usual log, and waits until it is warm. Settings not given have their defaults."""
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        folder, token = Path(name), secrets.token_hex(16)
        scratch, log = folder / "tmp", folder / "log"
        scratch.mkdir()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HANDLER_")}
        env |= {"HANDLER_TOKEN": token, "TMPDIR": str(scratch), "XDG_CONFIG_HOME": str(folder / "config")}
        env |= {f"HANDLER_{name.upper()}": str(value) for name, value in settings.items()}
        command = [str(binary.resolve()), "serve", "--listen", "127.0.0.1:0", "--data", str(data), "--allow-reuse"]
        with log.open("wb") as sink:
            process = subprocess.Popen([*command, *flags], env=env, cwd=folder, stderr=sink)
        try:
            while '"probed"' not in (text := log.read_text()):
                if process.poll() is not None:
                    raise SystemExit(f"the server ended:\n{text}")
                time.sleep(0.05)
            address = next(json.loads(line)["address"] for line in text.splitlines() if '"listening"' in line)
            yield Sidecar(process.pid, address, token, scratch)
        finally:
            process.terminate()
            process.wait()
