"""An OTLP receiver on loopback, which decodes with OpenTelemetry's own message definitions."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from conftest import wait_until
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def attributes(message):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in message.attributes}


class Receiver:
    """It answers with each of `statuses` and then with 200, and only while `open` is set. `answer` is the body."""

    def __init__(self):
        self.posts, self.accepted, self.statuses, self.open = [], [], [], threading.Event()
        self.answer = b""
        self.open.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.posts.append(self)
                receiver.open.wait()
                status = receiver.statuses.pop(0) if receiver.statuses else 200
                if status == 200:
                    receiver.accepted += ExportTraceServiceRequest.FromString(self.body).resource_spans
                with contextlib.suppress(OSError):
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(receiver.answer)))
                    self.end_headers()
                    self.wfile.write(receiver.answer)

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def env(self, **more):
        """The variables that send spans here at once. The names in `more` lack their OTEL_."""
        variables = {"EXPORTER_OTLP_ENDPOINT": self.url, "BSP_SCHEDULE_DELAY": 20, **more}
        return {f"OTEL_{name}": value for name, value in variables.items()}

    def spans(self):
        return [span for batch in list(self.accepted) for scope in batch.scope_spans for span in scope.spans]

    def ids(self):
        return [attributes(span)["handler.id"] for span in self.spans()]

    def wait_for(self, id):
        return wait_until(lambda: [span for span in self.spans() if attributes(span)["handler.id"] == id])[0]

    def close(self):
        self.open.set()
        self.server.shutdown()
        self.server.server_close()
