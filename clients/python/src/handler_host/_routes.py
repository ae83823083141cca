"""The `request` frames for the check, named handlers and sessions."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode

from ._request import whole

Route = dict[str, Any]


@dataclass
class SessionReply:
    """What a session's command has done so far."""

    state: str
    output: str = ""
    exit_code: int | None = None
    truncated: bool = False
    reason: str | None = None
    refused_hosts: list[str] = field(default_factory=list)


def _given(members: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value is not None}


def get(path: str, **query: Any) -> Route:
    text = urlencode(_given(query), doseq=True, errors="replace")
    return {"method": "GET", "path": f"{path}?{text}" if text else path}


class SessionRoutes:
    def __init__(self, name: str) -> None:
        self._path = "/v1/sessions/" + quote(name, safe="", errors="replace")

    def _with_body(self, method: str, tail: str, **body: Any) -> Route:
        return {"method": method, "path": self._path + tail, "body": _given(body)}

    def start(self, command: str | None, ssh: str | None, mirror: str | None, force: bool) -> Route:
        return self._with_body("PUT", "", command=command, ssh=ssh, mirror=mirror, force=force)

    def exec(self, action: str, code: str | None, wait_ms: float | None, allow_running: bool | None = None) -> Route:
        wait_ms = whole("wait_ms", wait_ms)
        return self._with_body("POST", "/exec", action=action, code=code, wait_ms=wait_ms, allow_running=allow_running)

    def input(
        self, data: str | bytes | None, signal: str | None, resize: tuple[int, int] | None, seq: int | None
    ) -> Route:
        keys = {"data_base64": base64.b64encode(data).decode()} if isinstance(data, bytes) else {"data": data}
        size = resize and {"cols": resize[0], "rows": resize[1]}
        return self._with_body("POST", "/input", **keys, signal=signal, resize=size, seq=seq)

    def lines(self, offset: int, limit: int | None) -> Route:
        return get(self._path + "/lines", offset=offset, limit=limit)

    def append(self, text: str) -> Route:
        return self._with_body("POST", "/lines", text=text)

    def clear(self) -> Route:
        return {"method": "DELETE", "path": self._path + "/lines"}

    def status(self) -> Route:
        return get(self._path)

    def stop(self) -> Route:
        return {"method": "DELETE", "path": self._path}
