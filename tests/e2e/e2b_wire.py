"""Speaks E2B's protocol directly, for tests that need to send what an SDK would not, or to see each answer."""

import base64
import json
import struct
from urllib.parse import urlencode

STREAM = {"Content-Type": "application/connect+json"}


def api(server, method, path, body=None, **headers):
    return server.request(method, path, body, {"Authorization": None, "X-API-Key": f"e2b_{server.token}", **headers})


def listed(server):
    return [each["sandboxID"] for each in api(server, "GET", "/v2/sandboxes").json]


def framed(message):
    text = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(text)) + text


def messages(response):
    while head := response.read(5):
        yield json.loads(response.read(struct.unpack(">BI", head)[1]))


class Box:
    def __init__(self, server, **wishes):
        made = api(server, "POST", "/v2/sandboxes", {"templateID": "base", **wishes})
        assert made.status == 201, made.raw
        self.server, self.ticket, self.id = server, made.json, made.json["sandboxID"]
        self.headers = {
            "Authorization": None,
            "E2b-Sandbox-Id": self.id,
            "X-Access-Token": made.json["envdAccessToken"],
        }

    def request(self, method, path, body=None, **headers):
        return self.server.request(method, path, body, self.headers | headers)

    def is_running(self):
        return {204: True, 502: False}[self.request("GET", "/health").status]

    def kill(self):
        return api(self.server, "DELETE", f"/sandboxes/{self.id}").status

    def read(self, path):
        return self.request("GET", "/files?" + urlencode({"path": path}))

    def write(self, path, data):
        return self.request("POST", "/files?" + urlencode({"path": path}), data)

    def files(self, method, **body):
        return self.request("POST", f"/filesystem.Filesystem/{method}", body)

    def stream(self, path, message, **headers):
        return messages(self.server.send("POST", path, framed(message), self.headers | STREAM | headers).getresponse())

    def start(self, command, **headers):
        """The events of a command after its first."""
        process = {"cmd": "/bin/bash", "args": ["-l", "-c", command]}
        events = self.stream("/process.Process/Start", {"process": process}, **headers)
        first = next(events)
        assert "start" in first.get("event", {}), first
        return events

    def run(self, command):
        """What a command writes to either stream."""
        data = [each["event"].get("data", {}) for each in self.start(command) if each]
        return b"".join(base64.b64decode(text) for each in data for text in each.values()).decode()

    def execute(self, code):
        """The last line of each type in the answer to a cell."""
        response = self.request("POST", "/execute", {"code": code})
        assert response.status == 200, response.raw
        return {line["type"]: line for line in map(json.loads, response.raw.splitlines())}
