"""`handler run --request`."""

import base64
import json

import pytest

ECHO = {"language": "python", "source": "def handler(input): return input"}


def send(handler, body, *flags):
    done = handler("run", "--request", "-", *flags, input=body if isinstance(body, str) else json.dumps(body))
    return done.returncode, json.loads(done.stdout)


def test_a_request_gives_one_outcome(handler):
    code, outcome = send(handler, ECHO | {"input": [None, 2**70], "id": "job-1", "reuse": "key"})
    assert (code, outcome["id"], outcome["output"]) == (0, "job-1", [None, 2**70])
    assert json.loads(handler("run", "--request", handler.write("r.json", json.dumps(ECHO))).stdout)["output"] == {}


def test_files_go_in_and_come_back(handler):
    source = "def handler(i): open('b.txt', 'w').write(open('a.txt').read().upper())"
    _, outcome = send(handler, ECHO | {"source": source, "files": {"a.txt": base64.b64encode(b"hi").decode()}})
    assert [(file["path"], base64.b64decode(file["data"])) for file in outcome["files"]] == [("b.txt", b"HI")]


@pytest.mark.parametrize(
    ("body", "mentions"),
    [
        ("", "empty"),
        ('{"language": ', "column 13"),
        ("[]", "object"),
        (ECHO | {"sandbox": "off"}, "sandbox"),
        (ECHO | {"language": "cobol"}, "cobol"),
        ({"handler": "named"}, "serve"),
    ],
)
def test_a_bad_request_gives_an_outcome(handler, body, mentions):
    code, outcome = send(handler, body)
    assert (code, outcome["error"]["kind"]) == (2, "invalid_request")
    assert mentions in outcome["error"]["message"]


def test_a_usage_error_gives_an_outcome(handler):
    code, outcome = send(handler, ECHO, "--input", "1")
    assert (code, outcome["error"]["kind"]) == (2, "invalid_request")


def test_grants_lie_within_the_flags_or_the_grantable_settings(handler):
    path = handler.write("data/a.txt", "granted")
    body = ECHO | {"source": "def handler(p): return open(p).read()", "input": str(path)}
    asking = body | {"grants": {"read": [str(path)]}}
    code, outcome = send(handler, asking)
    assert (code, outcome["error"]["kind"]) == (2, "denied")
    assert send(handler, asking, "--read", "data")[1]["output"] == "granted"
    handler.user_settings(f'[grantable]\nread = ["{path.parent}"]')
    assert send(handler, asking)[1]["output"] == "granted"
    assert send(handler, body)[1]["error"]["kind"] == "exception"


def test_a_request_cannot_undo_the_projects_time_limit(handler):
    body = ECHO | {"source": "def handler(i, context): return context.get_remaining_time_in_millis()"}
    assert 200_000 < send(handler, body | {"timeout_ms": 900_000})[1]["output"] <= 300_000
    handler.write("handler.toml", 'timeout = "50s"')
    assert send(handler, body | {"timeout_ms": 900_000})[1]["output"] <= 50_000
