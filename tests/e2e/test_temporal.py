"""`handler worker` against Temporal's development server, driven by the Python client."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from conftest import ROOT, processes_with, tool, wait_until
from registry import Registry
from serving import ECHO
from sessions import Relay
from temporal_service import PAYLOAD_LIMIT, Front, Service, Worker, certify
from temporalio.exceptions import ApplicationError, CancelledError

KEY = "key-6f1d0c9e"
# Leaves a detached process with the input's marker, and waits for a file or for good.
HOLD = """
import os, subprocess, time
def handler(input):
    subprocess.Popen(["sh", "-c", "sleep 200; :", input["marker"]], start_new_session=True)
    while not os.path.exists(input.get("until", "never")):
        time.sleep(0.05)
    return "released"
"""


@pytest.fixture(scope="module")
def service(make_module_handler):
    with contextlib.closing(Service(make_module_handler())) as service:
        yield service


@pytest.fixture(scope="module")
def worker(make_module_handler, service):
    runner = make_module_handler()
    runner.write("named/double.js", "exports.handler = (input) => input * 2")
    return Worker(runner, service, "--handlers", "named")


def hold(worker, until=None, **options):
    """Starts HOLD and waits until it runs. Gives the activity and its marker."""
    marker = f"held-{uuid.uuid4()}"
    activity = worker.python(HOLD, {"marker": marker, "until": str(until)}, **options)
    wait_until(lambda: processes_with(marker))
    return activity, marker


def attempts(worker, activity, count):
    """The log's lines for an activity, once there are this many."""

    def lines():
        return [line for line in worker.logs("call") if line["workflow_id"] == activity.handle.id]

    wait_until(lambda: len(lines()) >= count)
    return lines()


def living():
    """The parent of each live process, by its id and start time."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            fields = (entry / "stat").read_text().rpartition(")")[2].split()
            if fields[0] != "Z":
                found[int(entry.name), fields[19]] = int(fields[1])
    return found


def descendants(pid):
    processes, found, parents = living(), set(), {pid}
    while children := {process for process, parent in processes.items() if parent in parents}:
        found |= children
        parents = {child for child, _ in children}
    return found


def test_an_activity_can_be_a_folder_typescript_or_typed(worker):
    worker.runner.write("named/step/handler.ts", "import { n } from './n.js'; export const handler = () => n")
    worker.runner.write("named/step/n.ts", "export const n: number = 7")
    assert worker.start({"handler": "step"}).result() == 7
    fields = {"modules": {"n.py": "N = 2"}, "entry": "scale", "typed": True}
    body = {"language": "python", "source": "from n import N\ndef scale(by: float): return repr(by * N)", **fields}
    assert worker.start({**body, "input": 3}).result() == "6.0"


def test_the_example_survives_a_killed_worker(handler, service):
    example, queue = ROOT / "examples/temporal", str(uuid.uuid4())
    flags = ["--handlers", example / "handlers", "--slots", "8"]
    doomed, survivor = (Worker(handler, service, *flags, queue=queue) for _ in range(2))
    command = [sys.executable, example / "fan_out.py", "--temporal", service.address, "--task-queue", queue]
    with (handler.root / "results").open("w+") as results:
        driver = subprocess.Popen(command, **handler.options({"PYTHONDONTWRITEBYTECODE": "1"}, stdout=results))
        handler.started.append(driver)
        wait_until(lambda: len(doomed.logs("call")) >= 150, 200)
        started = descendants(doomed.process.pid) | descendants(survivor.process.pid)
        doomed.process.kill()
        assert driver.poll() is None
        _, errors = driver.communicate(timeout=250)
        assert driver.returncode == 0, errors
        results.seek(0)
        outputs = [json.loads(line) for line in results]

    def steps(number):
        return 0 if number == 1 else 1 + steps(3 * number + 1 if number % 2 else number // 2)

    assert outputs == [{"number": number, "steps": steps(number)} for number in range(1, 1001)]
    started |= descendants(survivor.process.pid)
    assert survivor.stop() == 0
    assert len(doomed.logs("call")) < 1000 and len(survivor.logs("call")) > 150
    assert len(started) > 2
    wait_until(lambda: not started & living().keys() and not handler.leftovers())


def test_a_killed_workers_call_dies_and_runs_again_elsewhere(handler, service):
    gate = handler.mkdir("gate")
    first = Worker(handler, service, "--read", gate)
    activity, marker = hold(first, gate / "open", heartbeat=3)
    first.process.kill()
    wait_until(lambda: not processes_with(marker))
    handler.write("gate/open", "")
    second = Worker(handler, service, "--read", gate, queue=first.queue)
    assert activity.result() == "released"
    assert attempts(second, activity, 1)[0]["attempt"] > 1


def test_inline_and_named_handlers(worker):
    assert worker.python(ECHO, {"a": ["é", None]}).result() == {"a": ["é", None]}
    assert worker.python(ECHO, None).result() is None
    assert worker.start({"handler": "double", "input": 21}).result() == 42
    exact = '{"z":123456789012345678901234567890,"a":1}'
    assert worker.start(f'{{"language":"python","source":"{ECHO}","input":{exact}}}').text() == exact


def test_a_failure_has_its_kind_and_outcome_and_is_not_retried(worker):
    source = "import os\ndef handler(input):\n    print('saw', os.environ['PIN'])\n    return input['sku']"
    activity = worker.start({"language": "python", "source": source, "secrets": {"PIN": "hunter22"}})
    failure = activity.failure()
    assert isinstance(failure, ApplicationError)
    assert (failure.type, failure.message, failure.non_retryable) == ("exception", "KeyError: 'sku'", True)
    [outcome] = failure.details
    assert outcome["error"]["line"] == 4 and "input['sku']" in outcome["error"]["traceback"]
    assert failure.failure.stack_trace == outcome["error"]["traceback"]
    assert outcome["stdout"].startswith("saw ") and "hunter22" not in json.dumps(outcome)
    assert [(line["attempt"], line["outcome"]) for line in attempts(worker, activity, 1)] == [(1, "exception")]
    assert "sku" not in worker.log_file.read_text()


def test_a_retryable_error_is_retried(worker):
    source = "def handler(input, context): raise context.RetryableError('busy', data={'after': 1})"
    activity = worker.start({"language": "python", "source": source})
    failure = activity.failure()
    assert (failure.non_retryable, failure.details[0]["error"]["data"]) == (False, {"after": 1})
    assert [line["attempt"] for line in attempts(worker, activity, 3)] == [1, 2, 3]


def test_a_timeout_is_retried(worker):
    source = "import time\ndef handler(input): time.sleep(100)"
    activity = worker.start({"language": "python", "source": source, "timeout_ms": 100, "id": "same"})
    failure = activity.failure()
    assert (failure.type, failure.non_retryable) == ("timeout", False)
    assert [line["attempt"] for line in attempts(worker, activity, 3)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "words"),
    [
        ([], {}, "invalid_request", "got 0"),
        ([{"handler": "double"}], {"name": "other"}, "invalid_request", 'not "other"'),
        ([{}, {}], {}, "invalid_request", "got 2"),
        (["{"], {}, "invalid_request", "not valid"),
        (['"double"'], {}, "invalid_request", "not a JSON object"),
        ([{"handler": "double"}], {"encoding": "binary/encrypted"}, "invalid_request", "binary/encrypted"),
        ([{"handler": "double", "inptu": 1}], {}, "invalid_request", "inptu"),
        ([{"handler": "../named/double"}], {}, "invalid_request", "no handler named"),
        ([{"handler": "double", "return_files": True}], {}, "invalid_request", "no files"),
        ([{"handler": "double", "grants": {"net": ["any"]}}], {}, "denied", "any"),
        ([{"handler": "double", "reuse": "key"}], {}, "denied", "reuse"),
    ],
)
def test_a_bad_request_fails_for_good(worker, arguments, options, kind, words):
    failure = worker.start(*arguments, **options).failure()
    assert (failure.type, failure.non_retryable) == (kind, True)
    assert words in failure.message


def test_results_and_failures_fit_the_namespaces_payload_limit(worker):
    assert worker.polling["max_payload"] == PAYLOAD_LIMIT
    source, largest = "def handler(input): return 'x' * (input - 2)", PAYLOAD_LIMIT - 64
    assert len(worker.python(source, largest).text()) == largest
    for length in (largest + 1, 5 << 20):
        failure = worker.python(source, length).failure()
        assert (failure.type, failure.non_retryable) == ("output_limit", True)
        assert f"{length} bytes" in failure.message and "Temporal's payload limit" in failure.message

    noisy = "def handler(input):\n    text = 'head' + '\\1é' * 10**6 + 'tail'\n    print(text)\n    raise OSError(text)"
    failure = worker.python(noisy).failure()
    [outcome] = failure.details
    assert failure.type == "exception" and failure.message.startswith("OSError: head")
    assert outcome["truncated"] and outcome["stdout"].startswith("head") and outcome["stdout"].endswith("tail\n")
    assert len(outcome["stdout"].encode()) < 9000


def test_heartbeats_keep_a_long_call_alive(worker):
    activity = worker.python("import time\ndef handler(input): time.sleep(5); return 1", heartbeat=3, attempts=1)
    assert activity.result() == 1


def test_the_activitys_deadline_is_the_calls(worker):
    source = "def handler(input, context): return context.get_remaining_time_in_millis()"
    assert 0 < worker.python(source, seconds=20).result() <= 20_000
    assert 0 < worker.python(source, in_all=20).result() <= 20_000
    activity, marker = hold(worker, seconds=3, attempts=1)
    assert attempts(worker, activity, 1)[0]["outcome"] in ("timeout", "cancelled")
    assert not processes_with(marker)


@pytest.mark.parametrize("options", [{}, {"heartbeat": 100}])
def test_a_cancel_kills_the_tree_before_it_is_reported(worker, options):
    activity, marker = hold(worker, **options)
    activity.wait(activity.handle.cancel())
    assert isinstance(activity.failure(), CancelledError)
    assert not processes_with(marker)
    assert "activity_task_canceled_event_attributes" in activity.events()
    [line] = attempts(worker, activity, 1)
    assert line["outcome"] == "cancelled" and line["wall_ms"] < 25_000


@pytest.mark.parametrize("order", ["pause", "reset"])
def test_a_paused_or_reset_activity_is_killed_and_runs_again(handler, service, order):
    def give(order):
        which = ["--address", service.address, "--workflow-id", activity.handle.id, "--activity-id", "1"]
        subprocess.run([tool("tools", "temporal"), "activity", order, *which], check=True, **handler.options())

    gate = handler.mkdir("gate")
    worker = Worker(handler, service, "--read", gate)
    activity, _ = hold(worker, gate / "open", seconds=1000)
    give(order)
    assert attempts(worker, activity, 1)[0]["outcome"] == "cancelled"
    wait_until(lambda: f"the activity was {order}" in activity.pending().last_failure.message)
    if order == "pause":
        give("unpause")
    handler.write("gate/open", "")
    assert activity.result() == "released"
    assert "WARN" not in worker.log_file.read_text()


def test_packages_are_installed_only_with_the_operators_consent(handler, service, worker):
    source = "import greeting\ndef handler(input): return greeting.VERSION"
    request = {"language": "python", "source": source, "packages": ["greeting"]}
    assert "grantable.install" in worker.start(request).failure().details[0]["error"]["hint"]
    with contextlib.closing(Registry()) as registry:
        registry.wheel("greeting", version="1.2")
        assert Worker(registry.attach(handler), service, "--allow-install").start(request).result() == "1.2"


def test_a_terminated_workflows_call_is_killed(worker):
    activity, marker = hold(worker)
    activity.wait(activity.handle.terminate())
    wait_until(lambda: not processes_with(marker))


def test_it_takes_no_more_tasks_than_it_has_slots(handler, service):
    gate = handler.mkdir("gate")
    busy = Worker(handler, service, "--slots", "2", "--read", gate)
    held = [hold(busy, gate / "open")[0] for _ in range(2)]
    # With one attempt each, a task that the busy worker took could not be finished by another.
    waiting = [busy.python(ECHO, number, attempts=1) for number in range(4)]
    wait_until(lambda: all(activity.pending() for activity in waiting))
    Worker(handler, service, queue=busy.queue)
    assert [activity.result() for activity in waiting] == [0, 1, 2, 3]
    assert not busy.logs("call")
    handler.write("gate/open", "")
    assert [activity.result() for activity in held] == ["released"] * 2


def test_sigterm_finishes_calls_and_takes_no_more(handler, service):
    gate = handler.mkdir("gate")
    worker = Worker(handler, service, "--read", gate, env={"HANDLER_SERVE_DRAIN_TIMEOUT": "100s"})
    activity, _ = hold(worker, gate / "open", attempts=1)
    worker.process.terminate()
    worker.wait_for_log("draining", calls=1)
    before = activity.pending().last_heartbeat_time
    wait_until(lambda: activity.pending().last_heartbeat_time != before)
    late = worker.python(ECHO, "late", seconds=10)
    wait_until(late.pending)
    handler.write("gate/open", "")
    assert activity.result() == "released"
    assert worker.process.wait(60) == 0
    assert len(worker.logs("call")) == 1 and not handler.leftovers()
    Worker(handler, service, queue=worker.queue)
    assert late.result() == "late"


@pytest.mark.parametrize(("drain", "signals"), [("200ms", 1), ("100s", 2)])
def test_a_call_that_outlasts_the_drain_is_killed_and_may_be_retried(handler, service, drain, signals):
    worker = Worker(handler, service, env={"HANDLER_SERVE_DRAIN_TIMEOUT": drain})
    activity, marker = hold(worker, attempts=1)
    for _ in range(signals):
        worker.process.send_signal(signal.SIGTERM)
        worker.wait_for_log("draining")
    assert worker.process.wait(60) == 0
    assert not processes_with(marker)
    failure = activity.failure()
    assert (failure.type, failure.non_retryable) == ("overloaded", False)


def test_it_rides_out_a_lost_connection_and_stops_without_one(handler, service):
    gate = handler.mkdir("gate")
    with contextlib.closing(Relay(int(service.address.rpartition(":")[2]))) as relay:
        worker = Worker(handler, service, "--slots", "1", "--read", gate, address=f"127.0.0.1:{relay.port}")
        activity, _ = hold(worker, gate / "open", attempts=1)
        relay.cut()
        handler.write("gate/open", "")
        assert activity.result() == "released"
        assert worker.python(ECHO, "next").result() == "next"
    assert worker.stop() == 0


def test_namespaces_are_apart(handler, service):
    worker = Worker(handler, service, env={"HANDLER_WORKER_NAMESPACE": "other"})
    elsewhere = worker.python(ECHO, 1)
    assert worker.python(ECHO, 2, namespace="other").result() == 2
    assert wait_until(elsewhere.pending).last_worker_identity == ""
    done = handler("worker", "--temporal", service.address, "--task-queue", "q", "--namespace", "absent")
    assert done.returncode == 3 and 'has no namespace "absent"' in done.stderr


@pytest.fixture
def secure(handler, service):
    """Makes a TLS front. The working directory has its authority, a client's certificate and a stranger's."""
    for name, authority in [("authority", None), ("localhost", "authority"), ("client", "authority")]:
        certify(handler.cwd, name, authority)
    certify(handler.cwd, "stranger")
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Front(service, handler.cwd, **options)))


def test_mutual_tls(handler, service, secure):
    address = f"127.0.0.1:{secure(wants_certificate=True).port}"
    trust, name = ["--tls-ca", "authority.pem"], ["--tls-server-name", "localhost"]
    identity = ["--tls-cert", "client.pem", "--tls-key", "client.key"]
    worker = Worker(handler, service, *trust, *name, *identity, address=address)
    assert worker.python(ECHO, "over TLS").result() == "over TLS"
    for flags, words in [
        ([], "pass --tls"),
        ([*trust, *name], "--tls-cert"),
        ([*trust, *name, "--tls-cert", "stranger.pem", "--tls-key", "stranger.key"], "--tls-cert"),
        ([*trust, *identity], "not valid for name"),
        (["--tls-ca", "stranger.pem", *name, *identity], "UnknownIssuer"),
    ]:
        done = handler("worker", "--temporal", address, "--task-queue", "q", *flags)
        assert done.returncode == 3 and "cannot reach Temporal" in done.stderr and words in done.stderr, done.stderr


def test_an_api_key_turns_tls_on_and_goes_with_every_request(handler, service, secure):
    front = secure(api_key=KEY)
    address, system = f"localhost:{front.port}", {"SSL_CERT_FILE": handler.cwd / "authority.pem"}
    worker = Worker(handler, service, address=address, env={"HANDLER_TEMPORAL_API_KEY": KEY, **system})
    assert worker.python("import time\ndef handler(input): time.sleep(1.2); return 1").result() == 1
    assert worker.stop() == 0 and front.refused == 0
    assert KEY not in worker.log_file.read_text()

    flags = ["worker", "--task-queue", "q", "--temporal"]
    done = handler(*flags, address, env={"HANDLER_TEMPORAL_API_KEY": "not-the-key", **system})
    assert done.returncode == 2 and "refused us: wrong API key" in done.stderr and "not-the-key" not in done.stderr
    done = handler(*flags, service.address, env={"HANDLER_TEMPORAL_API_KEY": KEY, **system})
    assert done.returncode == 3 and "the service uses TLS" in done.stderr


@pytest.mark.parametrize("runtime", ["process", "wasi"])
def test_a_handler_inherits_no_api_key(handler, service, runtime):
    env = {"HANDLER_TEMPORAL_API_KEY": KEY, "HANDLER_WORKER_TLS": "false", "PLAIN": "seen"}
    worker = Worker(handler, service, "--inherit-env", env=env)
    request = {"language": "node", "source": "exports.handler = () => ({...process.env})", "runtime": runtime}
    seen = worker.start(request).text()
    assert '"PLAIN":"seen"' in seen and KEY not in seen


def test_a_grant_does_not_expose_the_keys_files(handler, service, secure):
    address = f"localhost:{secure(api_key=KEY, wants_certificate=True).port}"
    handler.write("api.key", f"{KEY}\n")
    flags = ["--tls-ca", "authority.pem", "--tls-cert", "client.pem", "--tls-key", "client.key"]
    handler.user_settings(f'[grantable]\nread = ["{handler.cwd}"]')
    worker = Worker(handler, service, *flags, "--api-key-file", "api.key", address=address)

    def read(name, grant):
        source = "def handler(path): return open(path).read()"
        request = {"language": "python", "source": source, "input": str(handler.cwd / name)}
        activity = worker.start({**request, "grants": {"read": [str(handler.cwd / grant)]}})
        with contextlib.suppress(AssertionError):
            assert activity.failure().type in ("exception", "denied", "invalid_request", "unavailable")
            return ""
        return activity.result()

    assert "CERTIFICATE" in read("client.pem", "client.pem")
    for name in ("client.key", "api.key"):
        assert read(name, name) == read(name, "") == ""


@pytest.mark.parametrize(
    ("flags", "env", "code", "words"),
    [
        (["--secret", "HANDLER_TEMPORAL_API_KEY"], {"HANDLER_TEMPORAL_API_KEY": KEY}, 2, "would give handlers"),
        (["--inherit-env"], {"HANDLER_TEMPORAL_API_KEY": KEY, "COPY": KEY}, 2, "COPY would give handlers"),
        ([], {"HANDLER_TEMPORAL_API_KEY": f"{KEY}\nx"}, 2, "visible ASCII"),
        (["--api-key-file", KEY], {}, 2, "cannot read the file of --api-key-file"),
        (["--tls-cert", "/dev/null"], {}, 2, "needs both"),
        (["--tls-ca", "/dev/null"], {}, 2, "holds no certificate"),
        (["--tls-server-name", "localhost"], {"HANDLER_WORKER_TLS": "false"}, 2, "worker.tls is false"),
        ([], {"HANDLER_WORKER_TEMPORAL": f"http://me:{KEY}@localhost:1"}, 2, "not HOST:PORT"),
        ([], {"HANDLER_WORKER_TEMPORAL": "localhost"}, 2, "not HOST:PORT"),
        ([], {"HANDLER_WORKER_TEMPORAL": None}, 2, "--temporal"),
        ([], {"HANDLER_WORKER_TASK_QUEUE": None}, 2, "--task-queue"),
        ([], {"HANDLER_ALLOW_EXEC": "false"}, 2, "execution is turned off"),
        (["--python", "/absent", "--node", "/absent"], {}, 3, "/absent"),
        ([], {}, 3, "Connection refused"),
    ],
)
def test_it_does_not_start_when_set_up_wrongly(handler, flags, env, code, words):
    # Bound, so that the port is ours, but not listening.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        target = {"HANDLER_WORKER_TEMPORAL": f"127.0.0.1:{closed.getsockname()[1]}", "HANDLER_WORKER_TASK_QUEUE": "q"}
        done = handler("worker", *flags, env=target | env)
    assert done.returncode == code and words in done.stderr and KEY not in done.stderr, done.stderr
