"""Temporal's development server, its Python client, and a TLS front for it, all on loopback."""

import asyncio
import contextlib
import json
import socket
import subprocess
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import grpc
from conftest import tool, wait_until
from serving import Server
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RawValue, RetryPolicy
from temporalio.worker import UnsandboxedWorkflowRunner
from temporalio.worker import Worker as WorkflowWorker

PAYLOAD_LIMIT = 1 << 20


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@workflow.defn
class OneActivity:
    """Passes its arguments to run_handler, and the result back, without parsing them."""

    @workflow.run
    async def run(self, options: dict) -> RawValue:
        encoding = {"encoding": options.get("encoding", "json/plain").encode()}
        return await workflow.execute_activity(
            options.get("name", "run_handler"),
            args=[RawValue(Payload(metadata=encoding, data=text.encode())) for text in options["arguments"]],
            result_type=RawValue,
            task_queue=options["queue"],
            start_to_close_timeout=timedelta(seconds=options.get("seconds", 120)),
            schedule_to_close_timeout=timedelta(seconds=options["in_all"]) if "in_all" in options else None,
            heartbeat_timeout=timedelta(seconds=options["heartbeat"]) if "heartbeat" in options else None,
            retry_policy=RetryPolicy(timedelta(milliseconds=50), maximum_attempts=options.get("attempts", 3)),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )


class Service:
    """The server, and a client whose event loop has a thread of its own, so that tests stay synchronous."""

    def __init__(self, runner):
        port = free_port()
        self.address, self.clients, self.workers = f"127.0.0.1:{port}", {}, []
        settings = [
            "frontend.enableServerVersionCheck=false",
            f"limit.blobSize.error={PAYLOAD_LIMIT}",
            f"limit.blobSize.warn={PAYLOAD_LIMIT}",
        ]
        # It has no switch for its metrics, which it serves on the same loopback address.
        command = [tool("tools", "temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        command += ["--port", str(port), "--namespace", "other", *(f"--dynamic-config-value={s}" for s in settings)]
        log = runner.root / "temporal.log"
        with log.open("w") as output:
            options = runner.options({"TEMPORAL_VERSION_CHECK_DISABLED": "1"}, stdout=output, stderr=output)
            self.process = subprocess.Popen(command, **options)
        runner.started.append(self.process)
        wait_until(lambda: f":{port}" in log.read_text() or self.process.poll() is not None, 120)
        assert self.process.poll() is None, log.read_text()
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(200)

    async def client(self, namespace):
        if namespace not in self.clients:
            self.clients[namespace] = client = await Client.connect(self.address, namespace=namespace)
            runner = UnsandboxedWorkflowRunner()
            worker = WorkflowWorker(client, task_queue="workflows", workflows=[OneActivity], workflow_runner=runner)
            self.workers.append(await worker.__aenter__())
        return self.clients[namespace]

    def start(self, queue, *arguments, namespace="default", **options):
        """Schedules run_handler. An argument that is text is sent as it is, and any other as JSON."""
        texts = [argument if isinstance(argument, str) else json.dumps(argument) for argument in arguments]
        options = {"queue": queue, "arguments": texts, **options}
        client = self.wait(self.client(namespace))
        started = client.start_workflow(OneActivity.run, options, id=str(uuid.uuid4()), task_queue="workflows")
        return Activity(self, self.wait(started))

    def close(self):
        for worker in self.workers:
            self.wait(worker.shutdown())
        self.loop.call_soon_threadsafe(self.loop.stop)


class Activity:
    def __init__(self, service, handle):
        self.wait, self.handle = service.wait, handle

    def text(self):
        return self.wait(self.handle.result()).payload.data.decode()

    def result(self):
        return json.loads(self.text())

    def failure(self):
        """The activity's own error."""
        try:
            text = self.text()
        except WorkflowFailureError as failed:
            return failed.cause.cause or failed.cause
        raise AssertionError(f"it succeeded: {text[:200]}")

    def pending(self):
        """What Temporal knows of the activity while it is open."""
        return next(iter(self.wait(self.handle.describe()).raw_description.pending_activities), None)

    def events(self):
        return {event.WhichOneof("attributes") for event in self.wait(self.handle.fetch_history()).events}


class Worker:
    """A running `handler worker`, by default on a new task queue."""

    logs, wait_for_log, stop = Server.logs, Server.wait_for_log, Server.stop

    def __init__(self, runner, service, *args, queue=None, address=None, env=None):
        self.runner, self.service, self.queue = runner, service, queue or str(uuid.uuid4())
        with tempfile.NamedTemporaryFile(dir=runner.root, suffix=".log", delete=False) as log:
            self.log_file = Path(log.name)
            target = ["--temporal", address or service.address, "--task-queue", self.queue]
            self.process = runner.start("worker", *target, *args, env=env, stderr=log)
        self.polling = self.wait_for_log("polling")

    def start(self, *arguments, **options):
        return self.service.start(self.queue, *arguments, **options)

    def python(self, source, input=None, **options):
        return self.start({"language": "python", "source": source, "input": input}, **options)


def certify(folder, name, authority=None):
    """Makes NAME.pem and NAME.key: an authority, or a certificate for the host NAME that one has signed."""
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-days", "2", "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
    if authority:
        command += ["-CA", f"{authority}.pem", "-CAkey", f"{authority}.key"]
        command += ["-addext", f"subjectAltName=DNS:{name}", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


class Front(grpc.GenericRpcHandler):
    """A gRPC proxy that ends TLS and asks for an API key or a client certificate, as the server cannot."""

    def __init__(self, service, folder, api_key=None, wants_certificate=False):
        self.api_key, self.refused = api_key, 0
        self.behind = grpc.insecure_channel(service.address, [("grpc.enable_http_proxy", 0)])
        identity = [((folder / "localhost.key").read_bytes(), (folder / "localhost.pem").read_bytes())]
        clients = (folder / "authority.pem").read_bytes() if wants_certificate else None
        self.server = grpc.server(ThreadPoolExecutor(32), [self])
        credentials = grpc.ssl_server_credentials(identity, clients, wants_certificate)
        self.port = self.server.add_secure_port("127.0.0.1:0", credentials)
        self.server.start()

    def service(self, details):
        def forward(request, context):
            if self.api_key and dict(details.invocation_metadata).get("authorization") != f"Bearer {self.api_key}":
                self.refused += 1
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong API key")
            answer = self.behind.unary_unary(details.method).future(request, min(context.time_remaining(), 70))
            context.add_callback(answer.cancel)
            with contextlib.suppress(grpc.RpcError, grpc.FutureCancelledError):
                return answer.result()
            return context.abort(answer.code(), answer.details())

        return grpc.unary_unary_rpc_method_handler(forward)

    def close(self):
        self.server.stop(None).wait()
        self.behind.close()
