"""Reaches a server, and upgrades the HTTP connection."""

from __future__ import annotations

import contextlib
import http.client
import io
import re
import socket
import ssl
from typing import Any, cast
from urllib.parse import quote, urlsplit

from . import _json
from ._outcome import HandlerError, failed, parse_outcome

CONNECT_SECONDS = 30


class Server:
    def __init__(self, url: str, token: str | None, tls: ssl.SSLContext | None) -> None:
        if token is None:
            raise ValueError("a server needs a token")
        if not re.fullmatch(r"[!-~]+( +[!-~]+)*", token):
            raise ValueError("the token is empty, has a space at one end, or holds more than printable ASCII")
        self._url, self._tls = url, tls
        self._address: str | tuple[str, int]
        if url.startswith("unix:"):
            self._address, self._is_secure, authority, prefix = url[len("unix:") :], False, "localhost", ""
        else:
            # No error repeats the URL, which might hold a password.
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("the url must be http://HOST, https://HOST or unix:PATH")
            if "@" in parts.netloc or parts.query or parts.fragment or re.search(r"[\x00-\x20\x7f]", parts.netloc):
                raise ValueError("the url may have only a host, a port and a path")
            self._is_secure = parts.scheme == "https"
            default_port = 443 if self._is_secure else 80
            self._address = (parts.hostname, default_port if parts.port is None else parts.port)
            authority, prefix = parts.netloc.encode("idna").decode(), quote(parts.path.rstrip("/"), safe="/%:@")
        if tls is not None and not self._is_secure:
            raise ValueError("ssl_context needs an https:// url")
        self._upgrade = (
            f"GET {prefix}/v1/connect HTTP/1.1\r\nHost: {authority}\r\nAuthorization: Bearer {token}\r\n"
            "Connection: upgrade\r\nUpgrade: handler/1\r\n\r\n"
        ).encode()

    def __str__(self) -> str:
        return self._url

    def open(self) -> tuple[socket.socket, None]:
        try:
            with contextlib.ExitStack() as unless_upgraded:
                stream = self._connect(unless_upgraded)
                stream.sendall(self._upgrade)
                self._read_answer(stream)
                unless_upgraded.pop_all()
                return stream, None
        except (OSError, http.client.HTTPException) as why:
            may_pass = isinstance(why, ssl.SSLEOFError) or not isinstance(why, (ssl.SSLError, PermissionError))
            is_foreign = not isinstance(why, OSError)
            message = f"cannot connect to {self}: {'it does not answer in HTTP' if is_foreign else why}"
            raise failed("unavailable", message, retryable=may_pass and not is_foreign) from None

    def _connect(self, opened: contextlib.ExitStack) -> socket.socket:
        if isinstance(self._address, str):
            stream = opened.enter_context(socket.socket(socket.AF_UNIX))
            stream.settimeout(CONNECT_SECONDS)
            stream.connect(self._address)
            return stream
        stream = opened.enter_context(socket.create_connection(self._address, CONNECT_SECONDS))
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self._is_secure:
            return stream
        tls = self._tls or ssl.create_default_context()
        return opened.enter_context(tls.wrap_socket(stream, server_hostname=self._address[0]))

    def _read_answer(self, stream: socket.socket) -> None:
        with http.client.HTTPResponse(cast(Any, _Unbuffered(stream))) as response:
            response.begin()
            status = response.status
            if status == 101:
                return
            if status == 404:
                message = f"{self} has no /v1/connect: the server is too old for this client, or the URL is wrong"
                raise failed("unavailable", message, hint="upgrade the server, or correct `url`")
            response.fp = io.BufferedReader(cast(Any, response.fp))
            body = response.read(1 << 16)
        try:
            outcome = parse_outcome(_json.decode(body))
        except (ValueError, TypeError, AttributeError):
            outcome = None
        if outcome and not outcome.ok:
            raise HandlerError(outcome)
        raise failed(
            "denied" if status in (401, 403) else "unavailable",
            f"{self} answered the upgrade with status {status}",
            hint="a proxy in between must pass on upgrades, as it would for a WebSocket",
            retryable=status in (408, 429, 502, 503, 504),
        )


class _Unbuffered:
    """Keeps the HTTP parser from reading past the headers, into the first frame."""

    def __init__(self, stream: socket.socket) -> None:
        self._stream = stream

    def makefile(self, mode: str) -> socket.SocketIO:
        return self._stream.makefile("rb", buffering=0)
