"""Speaks the connection protocol, as docs/connection-protocol.md describes it."""

import json
import socket


class Connection:
    def __init__(self, stream):
        stream.settimeout(120)
        self.stream, self.reader = stream, stream.makefile("rb")

    @classmethod
    def private(cls, runner, *args):
        ours, theirs = socket.socketpair()
        with theirs:
            process = runner.start("serve", "--private", *args, stdin=theirs)
        connection = cls(ours)
        connection.process, connection.hello = process, connection.expect("hello", 0)
        return connection

    @classmethod
    def to(cls, server):
        connection = cls(server.socket())
        headers = (
            f"Host: localhost\r\nAuthorization: Bearer {server.token}\r\nConnection: upgrade\r\nUpgrade: handler/1"
        )
        connection.stream.sendall(f"GET /v1/connect HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert b" 101 " in connection.reader.readline()
        while connection.reader.readline().strip():
            pass
        connection.hello = connection.expect("hello", 0)
        return connection

    def send(self, tag, id, value=None):
        payload = b"" if value is None else value if isinstance(value, bytes) else json.dumps(value).encode()
        self.stream.sendall(f"{tag} {id} {len(payload)}\n".encode() + payload)

    def receive(self):
        """The next frame that is no ping, or None at the end."""
        line = self.reader.readline()
        if not line:
            return None
        tag, id, length = line.decode().split()
        value = json.loads(self.reader.read(int(length)) or "null")
        return self.receive() if tag == "ping" else (tag, int(id), value)

    def expect(self, tag, id):
        frame = self.receive()
        assert frame and frame[:2] == (tag, id), frame
        return frame[2]

    def start(self, id, source, logs=False, **fields):
        self.send("run", id, {"request": {"language": "python", "source": source, **fields}, "logs": logs})

    def run(self, id, source, **fields):
        self.start(id, source, **fields)
        return self.expect("outcome", id)

    def request(self, id, method, path, body=None):
        self.send("request", id, {"method": method, "path": path, "body": body})
        return self.expect("response", id)

    def close(self):
        self.reader.close()
        self.stream.close()
