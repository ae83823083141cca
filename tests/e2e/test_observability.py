"""Labels, log lines, trace context and the export of spans."""

import contextlib
import json
import socket
import time

import httpx2
import pytest
from conftest import wait_until
from connection import Connection
from mcp.client.streamable_http import streamable_http_client
from mcp_client import connect
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from otlp_receiver import Receiver, attributes
from serving import SLEEP, Server, WarmServer
from temporal_service import Service, Worker

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PARENT = f"00-{TRACE}-{CALLER}-01"
OTHER = f"00-{'1' * 32}-{'2' * 16}-00"
# Each gives its traceparent and its tracestate, from the context and then from the environment.
SEES = {
    "python": "import os\ndef handler(input, context):\n"
    "    return [context.traceparent, context.tracestate, os.getenv('TRACEPARENT'), os.getenv('TRACESTATE')]",
    "node": "exports.handler = (input, context) =>\n"
    "  [context.traceparent, context.tracestate, process.env.TRACEPARENT ?? null, process.env.TRACESTATE ?? null]",
}
SHELL = 'echo "\\"$TRACEPARENT $TRACESTATE\\""'
NONE = [None] * 4


@pytest.fixture(scope="module")
def server(make_module_handler):
    """It exports nothing."""
    runner = make_module_handler()
    runner.write("named/sees.py", SEES["python"])
    runner.write("named/billing.py", "def handler(input, context): return context.labels")
    settings = '[profiles.own]\ntimeout = "1m"\n[handlers.billing]\nprofile = "own"'
    return WarmServer(runner, "--handlers", "named", "--allow-reuse", settings=settings)


@pytest.fixture
def receiver():
    with contextlib.closing(Receiver()) as receiver:
        yield receiver


def post(server, headers, **fields):
    body = {"language": "python", "source": SEES["python"], **fields}
    return server.request("POST", "/v1/run", body, headers).json


def quick(server, id, **fields):
    assert server.run("echo 1", "shell", id=id, **fields)["ok"]


def test_a_log_line_has_the_labels_and_the_usage_but_the_metrics_have_no_labels(server):
    labels = {"order": 'A-"1"\n{', "équipe": ""}
    usage = server.run(id="labelled", labels=labels, traceparent=PARENT)["usage"]
    line = server.wait_for_log("call", id="labelled")
    assert (line["labels"], line["trace_id"], line["level"]) == (labels, TRACE, "INFO")
    assert all(line[name] == usage[name] for name in ("queue_ms", "cpu_ms", "peak_memory_bytes"))
    server.run(id="bare")
    assert not {"labels", "trace_id", "tenant", "error_type"} & server.wait_for_log("call", id="bare").keys()
    metrics = server.get("/metrics").raw.decode()
    assert 'handler_calls_total{api="http",language="python",outcome="ok"} ' in metrics
    assert "order" not in metrics and "tenant" not in metrics


def test_an_errors_type_is_logged_masked_and_cut(server):
    source = "import os\ndef handler(input): raise type('E' * 120 + os.environ['KEY'] * 900, (Exception,), {})()"
    server.run(source, id="long-type", secrets={"KEY": "sk_live_0123456789"})
    shown = server.wait_for_log("call", id="long-type")["error_type"]
    assert shown.startswith("E" * 120 + "***") and len(shown) <= 128 and "sk_" not in shown


def test_a_handler_with_a_profile_takes_labels(server):
    outcome = server.request("POST", "/v1/run", {"handler": "billing", "labels": {"a": "b"}}).json
    assert outcome["output"] == {"a": "b"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"labels": {str(number): "" for number in range(33)}}, "32 labels"),
        ({"labels": {"k" * 65: ""}}, "a label's key"),
        ({"labels": {"": ""}}, "a label's key"),
        ({"labels": {"a=b": ""}}, "a label's key"),
        ({"labels": {"a": "v" * 257}}, "257 bytes"),
        ({"traceparent": PARENT.upper()}, "traceparent is not valid"),
        ({"traceparent": PARENT, "tracestate": "no value"}, "tracestate"),
        ({"tracestate": "a=b"}, "needs `traceparent`"),
    ],
)
def test_a_bad_field_is_refused(server, fields, words):
    assert words in server.run(status=400, **fields)["error"]["message"]


def test_the_most_labels_are_taken(server):
    assert server.run(labels={f"{number:064}": "v" * 256 for number in range(32)})["ok"]


def test_the_label_flag(handler):
    run = ["run", "--lang", "node", "-e", "exports.handler = (input, context) => context.labels"]
    assert json.loads(handler(*run, "--label", "a=b=c", "--label", "d=").stdout) == {"a": "b=c", "d": ""}
    for label, words in [("a", "KEY=VALUE"), ("=b", "a label's key")]:
        done = handler(*run, "--label", label)
        assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize("runtime", ["process", "wasi"])
@pytest.mark.parametrize("language", SEES)
def test_a_handler_gets_the_trace(server, language, runtime):
    fields = {"language": language, "source": SEES[language], "runtime": runtime}
    assert (
        post(server, {"traceparent": PARENT, "tracestate": "a=1, b=2"}, **fields)["output"] == [PARENT, "a=1,b=2"] * 2
    )
    assert post(server, {}, **fields)["output"] == NONE


def test_a_shell_handler_gets_the_trace(server):
    assert server.run(SHELL, "shell", traceparent=PARENT, tracestate="a='$x")["output"] == f"{PARENT} a='$x"
    assert server.run(SHELL, "shell")["output"] == " "


@pytest.mark.parametrize(
    ("header", "seen"),
    [
        (f"cc-{TRACE}-{CALLER}-f1-later", PARENT),
        (f"{PARENT}-more", None),
        (f"ff-{TRACE}-{CALLER}-01", None),
        (f"00-{'0' * 32}-{CALLER}-01", None),
        (f"00-{TRACE}-{'0' * 16}-01", None),
        (f"00-{TRACE}-+{CALLER[1:]}-01", None),
        ("é", None),
    ],
)
def test_a_header_that_is_not_valid_is_ignored(server, header, seen):
    assert post(server, {"traceparent": header, "tracestate": "Not valid"})["output"] == [seen, None] * 2


def test_a_field_wins_over_the_header_and_a_named_variable_over_both(server):
    assert post(server, {"traceparent": PARENT, "tracestate": "a=1"}, traceparent=OTHER)["output"] == [OTHER, None] * 2
    assert post(server, {"traceparent": PARENT}, env={"TRACEPARENT": "own"})["output"] == [PARENT, None, "own", None]


def test_a_long_tracestate_loses_its_last_members(server):
    members = [f"{key}={'v' * 200}" for key in "abc"]
    assert post(server, {}, traceparent=PARENT, tracestate=",".join(members))["output"][1] == ",".join(members[:2])


def test_every_api_honours_the_trace(server):
    headers, seen = {"traceparent": PARENT}, [PARENT, None] * 2
    assert server.request("POST", "/v1/handlers/sees", {}, headers).json["output"] == seen
    assert server.request("POST", "/2015-03-31/functions/sees/invocations", {}, headers).json == seen
    program = {"language": "python3", "code": "import os; print(os.environ['TRACEPARENT'])"}
    assert server.request("POST", "/v1/sandbox/run", program, headers).json["data"]["stdout"] == f"{PARENT}\n"
    with contextlib.closing(Connection.to(server)) as connection:
        assert connection.run(1, SEES["python"], traceparent=PARENT)["output"] == seen
    client = httpx2.AsyncClient(headers={"Authorization": f"Bearer {server.token}", **headers}, trust_env=False)
    with connect(streamable_http_client(f"{server.url}/mcp", http_client=client), "auto") as tools:
        assert json.loads(tools.text("run_handler", language="python", source=SEES["python"])) == seen


@pytest.mark.parametrize("language", SEES)
def test_a_reused_process_sees_each_calls_own_trace(server, language):
    calls = [{"traceparent": PARENT, "tracestate": "a=1"}, {"traceparent": OTHER}, {}, {"traceparent": PARENT}]
    outcomes = [server.run(SEES[language], language, reuse="key", **fields) for fields in calls]
    assert [outcome["output"] for outcome in outcomes] == [
        [it.get("traceparent"), it.get("tracestate")] * 2 for it in calls
    ]
    assert [outcome["usage"]["start"] for outcome in outcomes] == ["warm", "reused", "reused", "reused"]


def test_a_span_describes_its_call_and_holds_nothing_private(handler, receiver):
    handler.write("named/sees.py", SEES["python"])
    env = receiver.env(
        EXPORTER_OTLP_ENDPOINT=f"{receiver.url}/base/",
        EXPORTER_OTLP_HEADERS="authorization=Bearer%20private-key, x-team=a",
        EXPORTER_OTLP_LOGS_HEADERS="authorization=private-key",
        EXPORTER_OTLP_LOGS_ENDPOINT=receiver.url.replace("//", "//user:private-key@"),
        SERVICE_NAME="steps",
        RESOURCE_ATTRIBUTES="service.name=loses,zone=eu%2C1",
    )
    server, before = Server(handler, "--handlers", "named", "--inherit-env", env=env), time.time_ns()
    body = {"handler": "sees", "id": "child", "labels": {"order": "7"}}
    outcome = server.request("POST", "/v1/run", body, {"traceparent": PARENT, "tracestate": "a=1"}).json
    span, usage = receiver.wait_for("child"), outcome["usage"]
    assert outcome["output"] == [f"00-{TRACE}-{span.span_id.hex()}-01", "a=1"] * 2 and span.span_id.hex() != CALLER
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE, CALLER, "a=1")
    assert (span.name, span.kind, span.status.code) == ("call sees", Span.SPAN_KIND_SERVER, Status.STATUS_CODE_UNSET)
    assert before < span.start_time_unix_nano < span.end_time_unix_nano < time.time_ns()
    expected = {"id": "child", "api": "http", "name": "sees", "language": "python", "runtime": "process"}
    expected |= {"outcome": "ok", "label.order": "7"}
    expected |= {name: usage[name] for name in ("start", "queue_ms", "cpu_ms", "peak_memory_bytes")}
    assert attributes(span) == {f"handler.{name}": value for name, value in expected.items()}
    assert attributes(receiver.accepted[0].resource) == {"service.name": "steps", "zone": "eu,1"}
    sent = receiver.posts[0]
    assert (sent.path, sent.headers["Content-Type"]) == ("/base/v1/traces", "application/x-protobuf")
    assert (sent.headers["Authorization"], sent.headers["X-Team"]) == ("Bearer private-key", "a")

    source = "def handler(input):\n    print('private output')\n    raise KeyError(input)  # private source"
    server.run(source, id="root", input="private input", secrets={"KEY": "private secret"})
    span = receiver.wait_for("root")
    assert (span.name, span.parent_span_id, attributes(span)["error.type"]) == ("call python", b"", "KeyError")
    assert (span.status.code, span.status.message) == (Status.STATUS_CODE_ERROR, "exception")
    assert server.wait_for_log("call", id="root")["trace_id"] == span.trace_id.hex() != TRACE

    for runtime in ("process", "wasi"):
        inherited = server.run("exports.handler = () => ({...process.env})", "node", runtime=runtime)["output"]
        assert inherited["OTEL_SERVICE_NAME"] == "steps" and "private-key" not in json.dumps(inherited)

    connection, _ = server.stream(SLEEP, id="hung-up")
    connection.sock.shutdown(socket.SHUT_RDWR)
    assert attributes(receiver.wait_for("hung-up"))["handler.outcome"] == "cancelled"
    assert server.stop() == 0 and len(receiver.spans()) == 5
    assert not any(b"private" in sent.body for sent in receiver.posts)
    assert "private" not in server.log_file.read_text()


@pytest.mark.parametrize(
    ("env", "exported"),
    [
        ({}, ["low", "high", "none"]),
        ({"TRACES_SAMPLER": "always_on"}, ["low", "high", "unsampled", "none"]),
        ({"TRACES_SAMPLER": "parentbased_always_off"}, ["low", "high"]),
        ({"TRACES_SAMPLER": "traceidratio", "TRACES_SAMPLER_ARG": "1e-12"}, ["high"]),
        ({"SDK_DISABLED": "TRUE"}, []),
        ({"TRACES_EXPORTER": "none"}, []),
    ],
)
def test_the_chosen_spans_are_sent_at_a_stop(handler, receiver, env, exported):
    own = {"EXPORTER_OTLP_TRACES_ENDPOINT": f"{receiver.url}/own", "BSP_SCHEDULE_DELAY": 600_000}
    server = Server(handler, env=receiver.env(**own, **env))
    parents = {"low": PARENT, "high": f"00-{'f' * 32}-{CALLER}-01", "unsampled": OTHER, "none": None}
    for id, parent in parents.items():
        seen = server.run(SHELL, "shell", id=id, traceparent=parent)["output"].strip() or None
        assert (seen != parent) == (id in exported)
    assert not receiver.posts and server.stop() == 0
    assert receiver.ids() == exported and [sent.path for sent in receiver.posts] == ["/own"] * bool(exported)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("EXPORTER_OTLP_PROTOCOL", "grpc", "the only protocol is http/protobuf"),
        ("TRACES_EXPORTER", "zipkin", "the only exporter is otlp"),
        ("EXPORTER_OTLP_ENDPOINT", "private-key", "not a URL"),
        ("EXPORTER_OTLP_HEADERS", "private-key", "not a list of headers"),
    ],
)
def test_variables_that_cannot_be_followed_get_a_warning(handler, receiver, name, value, words):
    server = Server(handler, env=receiver.env(**{name: value}))
    cause = server.wait_for_log("spans are not exported", level="WARN")["cause"]
    assert f"OTEL_{name}" in cause and words in cause and "private" not in cause
    quick(server, "unseen")
    assert server.stop() == 0 and not receiver.posts


def test_a_stalled_receiver_holds_up_no_call_and_no_stop(handler, receiver):
    receiver.open.clear()
    server = Server(handler, env=receiver.env(BSP_MAX_QUEUE_SIZE=3, EXPORTER_OTLP_TIMEOUT=600_000))
    quick(server, "sent")
    wait_until(lambda: receiver.posts)
    for number in range(8):
        quick(server, str(number))
    receiver.open.set()
    assert server.wait_for_log("the receiver of spans fell behind, and spans were dropped")["spans"] == 5
    receiver.wait_for("2")
    assert receiver.ids() == ["sent", "0", "1", "2"]
    receiver.open.clear()
    quick(server, "lost")
    assert server.stop() == 0 and server.logs("the receiver of spans did not take the last ones in time")


def test_a_batch_is_sent_again_only_if_that_can_help(handler, receiver):
    receiver.statuses += [400, 503]
    server = Server(handler, env=receiver.env())
    quick(server, "rejected")
    assert "400" in server.wait_for_log("cannot export spans", spans=1)["cause"]
    quick(server, "delayed")
    receiver.wait_for("delayed")
    assert receiver.ids() == ["delayed"] and len(receiver.posts) == 3


def test_spans_that_a_receiver_rejects_are_counted(handler, receiver):
    answer = ExportTraceServiceResponse(partial_success={"rejected_spans": 1, "error_message": "private"})
    receiver.answer = answer.SerializeToString()
    server = Server(handler, env=receiver.env())
    quick(server, "rejected")
    server.wait_for_log("the receiver rejected some spans", spans=1)
    assert server.stop() == 0 and len(receiver.posts) == 1 and "private" not in server.log_file.read_text()


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_stored_run_ends_once_and_keeps_its_trace_across_a_restart(handler, receiver, stop):
    first = Server(handler, settings='concurrency = 1\n[serve]\ndrain_timeout = "10ms"')
    runs = {"cut": {"source": SLEEP}, "secret": {"secrets": {"KEY": "private"}}, "one": {}, "two": {}, "three": {}}
    for id, fields in runs.items():
        body = {"id": id, "language": "python", "source": SEES["python"], "labels": {"a": "b"}, **fields}
        assert first.request("POST", "/v1/runs", body, {"traceparent": PARENT, "tracestate": "a=1 2"}).status == 202
    wait_until(lambda: first.get("/v1/runs/cut").json["state"] == "running")
    getattr(first.process, stop)()
    first.process.wait()
    # The runs no longer fit the queue together, so some must wait for room.
    second = Server(handler, settings="concurrency = 1\nqueue = 1", env=receiver.env())
    outcomes = {id: second.get(f"/v1/runs/{id}?wait_ms=60000").json["outcome"] for id in runs}
    span = receiver.wait_for("three")
    assert outcomes["three"]["output"] == [f"00-{TRACE}-{span.span_id.hex()}-01", "a=1 2"] * 2
    assert "new id" in outcomes["cut"]["error"]["hint"]
    metrics = second.get("/metrics").raw.decode()
    assert f'outcome="unavailable"}} {2 if stop == "kill" else 1}\n' in metrics and "overloaded" not in metrics
    assert second.stop() == 0 and sorted(receiver.ids()) == sorted(line["id"] for line in second.logs("call"))
    lines = first.logs("call") + second.logs("call")
    assert sorted((line["id"], line.get("error_type", line["outcome"])) for line in lines) == [
        (id, "Interrupted" if runs[id] else "ok") for id in sorted(runs)
    ]
    assert all((line["trace_id"], line["labels"]) == (TRACE, {"a": "b"}) for line in lines)


def test_a_receiver_that_is_down_is_reported_without_its_credentials(handler):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://user:private-key@127.0.0.1:{unheard.getsockname()[1]}/private-path"
        server = Server(handler, "--inherit-env", env={"OTEL_EXPORTER_OTLP_ENDPOINT": url})
        assert server.run('echo "\\"$OTEL_EXPORTER_OTLP_ENDPOINT\\""', "shell")["output"] == ""
        assert server.stop() == 0
    assert "refused" in server.logs("cannot export spans")[0]["cause"]
    assert "private" not in server.log_file.read_text()


def test_a_worker_exports_spans_and_logs_labels(make_handler, receiver):
    with contextlib.closing(Service(make_handler())) as service:
        worker = Worker(make_handler(), service, env=receiver.env())
        body = {"language": "shell", "source": SHELL, "id": "step", "labels": {"a": "b"}, "traceparent": PARENT}
        seen = worker.start(body).result()
        span = receiver.wait_for("step")
        assert seen == f"00-{TRACE}-{span.span_id.hex()}-01 " and span.parent_span_id.hex() == CALLER
        assert attributes(span)["handler.api"] == "temporal"
        line = worker.wait_for_log("call", id="step", trace_id=TRACE, language="shell")
        assert (line["labels"], line["start"]) == ({"a": "b"}, attributes(span)["handler.start"])
        assert worker.stop() == 0
