"""Responses count against `max_total_body` until their clients have read them."""

import contextlib
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import wait_until
from mcp_client import over_http
from serving import Server, events
from test_mcp import PNG

MIB = 1 << 20
# More than the buffers of a loopback connection take.
SIZE = 24 * MIB
RESULT = "def handler(input): return 'x' * input['size']"
FILE = "def handler(input):\n    with open('a', 'wb') as file: file.write(bytes(input['size']))"
IMAGE = f"def handler(input):\n    with open('a.png', 'wb') as file: file.write({PNG!r} + bytes(1 << 20))"


def run(source, size, **fields):
    return {"language": "python", "source": source, "input": {"size": size}, **fields}


# For each way to get a large response: its request for a size, and its status when there is no room.
WAYS = {
    "result": (lambda size: ("/v1/run", run(RESULT, size), {}), 429),
    "wasi": (lambda size: ("/v1/run", run(RESULT, size, runtime="wasi"), {}), 429),
    "files": (lambda size: ("/v1/run", run(FILE, size), {}), 429),
    "events": (lambda size: ("/v1/run", run(RESULT, size), {"Accept": "text/event-stream"}), 200),
    "lambda": (lambda size: ("/2015-03-31/functions/result/invocations", {"size": size}, {}), 429),
    "dify": (lambda size: ("/v1/sandbox/run", {"language": "python3", "code": f"print('x' * {size})"}, {}), 503),
}


def serve(runner, total):
    runner.write("handlers/result.py", RESULT)
    runner.write("handlers/image.py", IMAGE)
    settings = f"[serve]\nmax_body = '1MiB'\nmax_total_body = '{total}'\nclient_timeout = '5m'"
    return Server(runner, "--handlers", "handlers", settings=settings)


@pytest.fixture(scope="module")
def server(make_module_handler):
    return serve(make_module_handler(), "1MiB")


@contextlib.contextmanager
def unread(server, way):
    """A response that takes the whole budget. Only its first bytes have been read."""
    path, body, headers = WAYS[way][0](SIZE)
    with contextlib.closing(server.send("POST", path, body, headers)) as connection:
        response = connection.getresponse()
        assert response.status == 200 and len(response.read(1000)) == 1000
        yield response


def has_room(server):
    return server.request("POST", "/v1/handlers/result", b'{"size": 1}'.rjust(200_000)).status == 200


@pytest.mark.parametrize("way", WAYS)
def test_a_response_is_counted_until_it_is_read(server, way):
    with unread(server, way) as response:
        assert not has_room(server)
        assert server.run()["ok"]
        assert len(response.read()) > SIZE - 1000
        wait_until(lambda: has_room(server))


def test_output_that_finds_no_room_is_refused_in_each_protocols_words(server):
    with unread(server, "result"), ThreadPoolExecutor(len(WAYS)) as pool:
        responses = pool.map(lambda way: server.request("POST", *WAYS[way][0](MIB)), WAYS)
        responses = dict(zip(WAYS, responses, strict=True))
    for way, response in responses.items():
        assert (way, response.status) == (way, WAYS[way][1])
        assert b"no room" in response.raw and len(response.raw) < 2000
    ((_, streamed),) = events(responses["events"].raw.splitlines(keepends=True))
    for outcome in [streamed, *(responses[way].json for way in ["result", "wasi", "files"])]:
        assert (outcome["error"]["kind"], outcome["error"]["retryable"]) == ("overloaded", True)
        assert (outcome["ok"], outcome["started"], outcome["output"], outcome["files"]) == (False, True, None, [])
    wait_until(lambda: has_room(server))


def test_output_waits_for_room_and_a_deadline_does_not_blame_the_handler(server):
    with unread(server, "result"):
        hurried = server.run(RESULT, input={"size": MIB}, timeout_ms=3000, status=429)
        assert "before the deadline" in hurried["error"]["message"]
        _, response = server.stream("def handler(input):\n    print('done')\n    return 'x' * 2**20")
        stream = events(response)
        assert next(stream)[0] == "stdout"
    *_, (_, outcome) = stream
    assert (outcome["error"], outcome["output"]) == (None, "x" * MIB)


def test_a_large_reply_to_a_get_is_refused(server):
    lines = "/v1/sessions/large/lines"
    wait_until(lambda: server.request("POST", lines, {"text": ("x" * 1000 + "\n") * 200}).status == 200)
    with unread(server, "result"):
        assert server.get(f"{lines}?limit=200").status == 429
        assert server.get(f"{lines}?limit=2").status == 200
    response = wait_until(lambda: (response := server.get(f"{lines}?limit=200")).status == 200 and response)
    assert int(response.getheader("Content-Length")) == len(response.raw) > 200_000


def test_the_images_of_an_mcp_answer_are_counted(handler):
    with over_http(serve(handler, "2MiB")) as tools:
        assert [part.type for part in tools.call("image").content] == ["text", "image"]
        (text,) = tools.call("image").content
        assert "the images are left out" in text.text


def test_clients_that_do_not_read_cannot_fill_the_memory(handler):
    server, size = serve(handler, "64MiB"), 30 * MIB
    assert server.run()["ok"]
    before = handler.peak_memory(server.process)
    connections = [server.send("POST", "/v1/run", run(RESULT, size)) for _ in range(10)]
    responses = list(map(http.client.HTTPConnection.getresponse, connections))
    assert sorted(response.status for response in responses) == [200] * 2 + [429] * 8
    assert handler.peak_memory(server.process) - before < 6 * size
    assert {len(json.load(response)["output"]) for response in responses if response.status == 200} == {size}
