"""Our own HTTP API."""

import base64
import hashlib
import json

import jsonschema
import pytest
from conftest import wait_until
from openapi_spec_validator import validate
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from serving import ECHO, SLEEP, Server, events


@pytest.fixture(scope="module")
def server(make_module_handler):
    runner = make_module_handler()
    runner.write("handlers/echo.py", ECHO)
    runner.write("handlers/double.mjs", "export const handler = (n) => n * 2")
    return Server(runner, "--handlers", "handlers", "--allow-reuse")


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.get("/metrics").raw.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@pytest.mark.parametrize("runtime", ["process", "wasi"])
@pytest.mark.parametrize(
    ("language", "source"),
    [
        ("python", "def handler(input):\n    print('hi')\n    return input"),
        ("node", "function handler(input) { console.log('hi'); return input }"),
    ],
)
def test_inline_source_runs_and_keeps_digits_and_key_order(server, language, source, runtime):
    value = {"z": 2**70, "a": ["é", None]}
    outcome = server.run(source, language, input=value, runtime=runtime, id="mine")
    assert (outcome["ok"], outcome["id"], outcome["runtime"], outcome["stdout"]) == (True, "mine", runtime, "hi\n")
    assert list(outcome["output"].items()) == list(value.items())


def test_a_handlers_failure_is_200_with_its_cause(server):
    error = server.run("def handler(input):\n    return input['sku']")["error"]
    assert (error["kind"], error["type"], error["line"]) == ("exception", "KeyError", 2)


def test_a_large_input_comes_back_whole(server):
    value = {"text": "añ" * 3_000_000}
    assert server.run(input=value)["output"] == value


def test_files_go_in_and_come_out(server):
    source = "def handler(input):\n    open('out.bin', 'wb').write(open('in/a.bin', 'rb').read()[::-1])"
    files = {"in/a.bin": base64.b64encode(b"\x00\xff\x01").decode()}
    [made] = server.run(source, files=files)["files"]
    assert (made["path"], base64.b64decode(made["data"])) == ("out.bin", b"\x01\xff\x00")
    assert made["sha256"] == hashlib.sha256(b"\x01\xff\x00").hexdigest()
    assert "data" not in server.run(source, files=files, return_files=False)["files"][0]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not a JSON object"),
        (b'{"language": "python",\n "source": }', "line 2 column"),
        (b'{"source": "\xff"}', "not UTF-8"),
        ({"language": "cobol", "source": "x"}, "cobol"),
        ({"language": "python", "source": " "}, "empty"),
        ({"language": "python", "source": ECHO, "sandbox": "off"}, "sandbox"),
        ({"language": "python", "source": ECHO, "id": "a\r\nX-Evil: 1"}, "id"),
        ({"language": "python", "source": ECHO, "files": {"../x": ""}}, ".."),
        ({"language": "python", "source": ECHO, "handler": "echo"}, "either"),
        ({"handler": "nobody"}, "nobody"),
        ({"language": "python", "source": ECHO, "env": {"PORT": 80}}, "env.PORT: invalid type"),
        ({"language": "python", "source": ECHO, "packages": ["six", None]}, "packages[1]: invalid type"),
        (b'{"language": "python", "source": "handler = id"} {}', "trailing characters"),
    ],
)
def test_a_bad_body_is_400_and_names_the_cause(server, body, words):
    response = server.request("POST", "/v1/run", body)
    assert (response.status, response.json["error"]["kind"]) == (400, "invalid_request")
    assert words in response.json["error"]["message"]


def test_a_source_past_its_limit_is_413(server):
    assert server.run("#" * (5 << 20), status=413)["error"]["type"] == "TooLarge"


def test_a_named_handler_takes_the_body_as_its_input(server):
    assert server.request("POST", "/v1/handlers/double", b"21").json["output"] == 42
    assert server.request("POST", "/v1/handlers/echo").json["output"] == {}
    assert server.request("POST", "/v1/run", {"handler": "double", "input": 4}).json["output"] == 8
    assert server.request("POST", "/v1/handlers/echo?id=named").getheader("X-Call-Id") == "named"
    assert server.request("POST", "/v1/handlers/echo", b"{").status == 400
    assert "timeout" in server.request("POST", "/v1/handlers/echo?timeout=1").json["error"]["message"]
    assert server.request("POST", "/v1/handlers/nobody").status == 404
    assert ("double", "node") in [(it["name"], it["language"]) for it in server.get("/v1/handlers").json["handlers"]]


@pytest.mark.parametrize("query", ["", "?reuse=key"])
def test_an_edit_takes_effect_on_the_next_call(server, query):
    for version in range(3):
        path = server.runner.write("handlers/edited.py", f"def handler(input): return {version}")
        assert server.request("POST", f"/v1/handlers/edited{query}").json["output"] == version
    path.unlink()
    assert server.request("POST", f"/v1/handlers/edited{query}").status == 404


def test_two_files_of_one_stem_are_an_error_not_a_guess(server):
    server.runner.write("handlers/twin.py", ECHO)
    server.runner.write("handlers/twin.js", "const handler = () => 1")
    response = server.request("POST", "/v1/handlers/twin")
    assert (response.status, "twin.py or twin.js" in response.json["error"]["message"]) == (503, True)


def test_an_empty_file_is_the_operators_fault_and_is_named(server):
    server.runner.write("handlers/blank.py", "\n")
    response = server.request("POST", "/v1/handlers/blank")
    assert (response.status, "blank.py: it is empty" in response.json["error"]["message"]) == (503, True)


def test_a_wrong_method_gets_an_outcome_too(server):
    response = server.get("/v1/run")
    assert (response.status, response.getheader("Allow")) == (405, "POST")
    assert (response.json["error"]["kind"], "GET" in response.json["error"]["message"]) == ("invalid_request", True)
    assert server.request("GET", "/v1/run", headers={"Authorization": None}).status == 401


@pytest.mark.parametrize(("weight", "media_type"), [("0", "application/json"), ("0.5", "text/event-stream")])
def test_a_weight_of_zero_declines_events(server, weight, media_type):
    response = server.request("POST", "/v1/handlers/echo", headers={"Accept": f"text/event-stream; q={weight}"})
    assert response.getheader("Content-Type") == media_type


def test_reuse_shares_a_process_only_under_one_key(server):
    source = "calls = []\ndef handler(input):\n    calls.append(1)\n    return len(calls)"
    counts = [server.run(source, **key)["output"] for key in [{"reuse": "a"}, {"reuse": "a"}, {"reuse": "b"}, {}, {}]]
    assert counts == [1, 2, 1, 1, 1]


def test_logs_arrive_while_the_call_runs_and_a_cancel_ends_it(server):
    _, response = server.stream(SLEEP)
    id, stream = response.getheader("X-Call-Id"), events(response)
    name, data = next(stream)
    assert (name, data["text"].strip()) == ("stdout", "started")
    assert server.runs()[id]["queued"] is False
    assert server.run(id=id, status=400)["error"]["kind"] == "invalid_request"
    assert server.request("DELETE", f"/v1/runs/{id}").status == 204
    name, outcome = list(stream)[-1]
    assert (name, outcome["error"]["kind"], outcome["stdout"]) == ("outcome", "cancelled", "started\n")
    assert server.request("DELETE", f"/v1/runs/{id}").status == 404


def test_the_events_add_up_to_the_logs(server):
    text = "a\r\nevent: outcome\n\ndata: 東\r"
    source = "import sys\ndef handler(input):\n    print(input, end='')\n    print('e', file=sys.stderr)\n    return 1"
    *logs, (last, outcome) = events(server.stream(source, input=text)[1])
    joined = {log: "".join(data["text"] for name, data in logs if name == log) for log in ["stdout", "stderr"]}
    assert joined == {"stdout": text, "stderr": "e\n"}
    assert (last, outcome["output"]) == ("outcome", 1)


def test_a_refused_request_for_events_keeps_its_status(server):
    _, response = server.stream(" ")
    assert (response.status, json.load(response)["error"]["kind"]) == (400, "invalid_request")


def test_an_id_with_a_slash_can_be_cancelled(server):
    call = server.sleeper("flow/7")
    assert server.request("DELETE", "/v1/runs/flow%2F7").status == 204
    assert call.result()["error"]["kind"] == "cancelled"


@pytest.mark.parametrize("accept", ["application/json", "text/event-stream"])
def test_a_hang_up_cancels(server, accept):
    body = {"language": "python", "source": SLEEP, "id": accept, "timeout_ms": 250_000}
    connection = server.send("POST", "/v1/run", body, {"Accept": accept})
    wait_until(lambda: accept in server.runs())
    connection.close()
    wait_until(lambda: accept not in server.runs(), 10)
    assert server.wait_for_log("call", id=accept, hung_up=True)["outcome"] == "cancelled"


def test_the_probe_takes_languages_and_a_runtime(server):
    names = {check["name"] for check in server.get("/v1/check?language=js").json["checks"]}
    assert {"temp_dir", "node", "sandbox"} <= names and "python" not in names
    assert server.get("/v1/check?language=python&language=node&runtime=wasi").json["ok"]
    for query in ["language=cobol", "runtime=jvm", "colour=red"]:
        assert server.get(f"/v1/check?{query}").status == 400


def test_metrics_count_calls_by_outcome_and_show_the_pools(server):
    def counts():
        return [
            metric(server, "handler_calls_total", outcome="ok"),
            metric(server, "handler_calls_total", outcome="load"),
            metric(server, "handler_call_duration_seconds_count"),
            metric(server, "handler_refused_requests_total", status="401"),
        ]

    before = counts()
    server.run(), server.run(), server.run("def")
    server.request("GET", "/v1/runs", headers={"Authorization": None})
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 1, 3, 1]
    wait_until(lambda: metric(server, "handler_pools") >= 1)
    wait_until(lambda: metric(server, "handler_spare_processes") >= 1)


def test_the_log_has_the_id_and_none_of_the_request(server):
    source = "import os\ndef handler(input):\n    print(input)\n    raise ValueError(input + os.environ['K']) # CANARY"
    assert "CANARY" in server.run(source, input="CANARY", secrets={"K": "CANARY2"}, id="logged")["error"]["message"]
    server.run(timeout_ms="CANARY", status=400)
    server.run(nan="CANARY", id="logged-last", status=400)
    assert server.wait_for_log("call", id="logged")["outcome"] == "exception"
    server.wait_for_log("refused", id="logged-last")
    assert "CANARY" not in server.log_file.read_text() and server.token not in server.log_file.read_text()


def test_the_description_is_valid_openapi_and_fits_real_traffic(server):
    description = server.get("/openapi.json").json
    validate(description)
    request = {"language": "python", "source": "def handler(input): open('a', 'w')", "grants": {"net": []}}
    samples = [
        ("RequestBody", request),
        ("Outcome", server.request("POST", "/v1/run", request).json),
        ("Outcome", server.run("def")),
        ("Outcome", server.get("/nowhere").json),
        ("EnvCheck", server.get("/v1/check").json),
        ("Handlers", server.get("/v1/handlers").json),
    ]
    for name, sample in samples:
        jsonschema.validate(sample, {"$ref": f"#/components/schemas/{name}", "components": description["components"]})
