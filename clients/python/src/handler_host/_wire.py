"""Frames over a socket that never blocks."""

from __future__ import annotations

import contextlib
import re
import socket
import ssl
from collections import deque
from collections.abc import Iterator

HEADER = re.compile(rb"([!-~]+) ([0-9]{1,20}) ([0-9]{1,20})\n")
MAX_HEADER = 128
READ_SIZE = 1 << 16
NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Outbox:
    """Frames that wait to be sent. KeyboardInterrupt may strike at any line, and leaves it in order."""

    def __init__(self) -> None:
        self._frames: deque[tuple[memoryview, list[int]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._frames)

    def add(self, tag: str, id: int, payload: bytes) -> None:
        self._frames.append((memoryview(b"%s %d %d\n%s" % (tag.encode(), id, len(payload), payload)), []))

    def flush(self, stream: socket.socket) -> None:
        """Sends as much as the socket takes."""
        with contextlib.suppress(*NOT_NOW):
            while self._frames:
                frame, counts = self._frames[0]
                sent = sum(counts)
                if sent == len(frame):
                    self._frames.popleft()
                else:
                    counts[:] = [sent]
                    # No bytecode runs between the send and the record of it, so no signal's handler can either.
                    counts.extend(map(stream.send, [frame[sent:]]))


class Inbox:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def read(self, stream: socket.socket) -> Iterator[tuple[str, int, bytearray]]:
        """Reads what has arrived, and yields the frames that are now whole."""
        with contextlib.suppress(*NOT_NOW):
            while piece := stream.recv(READ_SIZE):
                self._buffer += piece
                yield from self._whole_frames()
                # `poll` would not see what is left in the TLS layer, so that is read until it is empty.
                if not isinstance(stream, ssl.SSLSocket):
                    return
            raise EOFError("the host closed it")

    def _whole_frames(self) -> Iterator[tuple[str, int, bytearray]]:
        buffer = self._buffer
        while header := HEADER.match(buffer, 0, MAX_HEADER):
            start = header.end()
            end = start + int(header[3])
            if len(buffer) < end:
                return
            frame = header[1].decode(), int(header[2]), buffer[start:end]
            del buffer[:end]
            yield frame
        if len(buffer) >= MAX_HEADER or b"\n" in buffer:
            raise ValueError("the host sent something that is not a frame")
