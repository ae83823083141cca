"""How hosts and connections start, fail and end."""

import asyncio
import contextlib
import json
import os
import select
import signal
import socket
import ssl
import subprocess
import sys
import threading
import unittest
from unittest import mock

from handler_host import AsyncHost, HandlerError, Host, _call, _connection
from support import (
    ASK,
    ECHO,
    TOKEN,
    TREE,
    alive,
    children,
    folder,
    has_ended,
    in_thread,
    listener,
    new_marker,
    server,
    wait_until,
)

UPGRADED = b"HTTP/1.1 101 Switching Protocols\r\n\r\n"


def frame(tag, id, value):
    return f"{tag} {id} {len(json.dumps(value))}\n{json.dumps(value)}".encode()


def hello(protocol=1):
    return UPGRADED + frame("hello", 0, {"protocol": protocol, "version": "9.0.0", "max_length": 999, "new": 1})


@contextlib.contextmanager
def scripted(*answers):
    """A host for a server that sends each answer after it has read something."""

    def serve(stream):
        for answer in answers:
            stream.recv(4096)
            stream.sendall(answer)
        while stream.recv(4096):
            pass

    with listener(serve) as port, Host(f"http://127.0.0.1:{port}", TOKEN) as host:
        yield host


def server_tls():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("localhost.pem", "localhost.key")
    return tls


def client_tls():
    tls = ssl.create_default_context(cafile="authority.pem")
    # The tests' authority has no key usage, which newer Pythons ask for.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return tls


def program(text):
    start = "import os, sys, time\nfrom handler_host import *\nfrom support import *\n"
    command = [sys.executable, "-B", "-W", "error::ResourceWarning", "-c", start + text]
    return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True)


class Case(unittest.TestCase):
    def failed(self, outcome, words, kind="unavailable", retryable=False, started=False):
        self.assertEqual((outcome.error.kind, outcome.error.retryable, outcome.started), (kind, retryable, started))
        self.assertIn(words, outcome.error.message)
        self.assertNotIn(TOKEN, repr(outcome))


class PrivateHosts(Case):
    def test_a_dead_host_is_replaced_and_a_closed_one_is_not(self):
        with Host() as host:
            [pid] = wait_until(children)
            marker = new_marker()
            outcome = host.run(TREE, marker, on_log=lambda _: os.kill(pid, signal.SIGKILL))
            self.failed(outcome, "killed by signal 9", retryable=True, started=True)
            wait_until(lambda: not alive(marker))
            self.assertEqual(host.call(ECHO, 1), 1)
            self.failed(host.run(TREE, marker, on_log=lambda _: host.close()), "closed", "cancelled", started=True)
        self.failed(host.run(ECHO), "closed")
        self.assertEqual(children(), set())

    def test_a_cell_tells_that_its_variables_ended_with_the_host(self):
        with Host() as host:
            for name in ("kept", "stopped"):
                self.assertFalse(host.session(name).cell("total = 5").state_lost)
            host.session("stopped").stop()
            [pid] = children()
            host.run(TREE, new_marker(), on_log=lambda _: os.kill(pid, signal.SIGKILL))
            reply = host.session("kept").cell("'total' in globals()")
            self.assertEqual((reply.value, reply.state_lost, len(reply.warnings)), (False, True, 1))
            self.assertEqual([host.session(name).cell("1").state_lost for name in ("kept", "stopped")], [False] * 2)

    def test_the_start_may_run_the_fork_hooks_as_it_does_under_gevent(self):
        text = """import functools, signal, subprocess
signal.alarm(60)
subprocess.Popen = functools.partial(subprocess.Popen, preexec_fn=int)
print(Host().call(ECHO, 1))
"""
        with program(text) as parent:
            self.assertEqual(parent.communicate()[0], "1\n")

    def test_a_host_that_cannot_start_says_why(self):
        old = folder({"old": "#!/bin/sh\necho \"error: unexpected argument '--private' found\" >&2; exit 2"}) / "old"
        old.chmod(0o755)
        cases = {"'--nonsense'": {"args": ["--nonsense"]}, "No such": {"binary": "./none"}, "too old": {"binary": old}}
        for words, arguments in cases.items():
            with Host(**arguments) as host:
                self.failed(host.run(ECHO), words)
                self.assertRaisesRegex(HandlerError, words, host.sessions)

    def test_a_failed_check_gives_its_report(self):
        with Host(args=["--node", folder() / "missing"]) as host:
            self.assertIs(host.check("node")["ok"], False)

    def test_what_is_too_long_is_not_sent(self):
        with Host(args=["--config", folder({"a.toml": "serve.max_body = '4KiB'"}) / "a.toml"]) as host:
            self.failed(host.run(ECHO, "x" * 5000), "the host takes 4,096", "invalid_request")
            self.assertIn("longer than", host.call(ASK, functions={"f": lambda _: "x" * 5000}))

    @mock.patch.object(_call, "CANCEL_SECONDS", 0.05)
    def test_a_cancel_while_a_frame_is_half_sent(self):
        def interrupt(host):
            wait_until(lambda: host._client._current._outbox)
            os.kill(os.getpid(), signal.SIGINT)

        @contextlib.contextmanager
        def stopped():
            [pid] = children()
            os.kill(pid, signal.SIGSTOP)
            try:
                yield
            finally:
                os.kill(pid, signal.SIGCONT)
            self.assertEqual(children(), {pid})

        async def cancel_a_task():
            async with AsyncHost() as host:
                await host.call(ECHO)
                with stopped(), self.assertRaises(asyncio.TimeoutError):
                    await asyncio.wait_for(host.run(ECHO, "x" * 4_000_000), 0.05)
                self.assertEqual(await host.call(ECHO, 1), 1)

        with Host() as host:
            host.call(ECHO)
            with stopped():
                in_thread(interrupt, host)
                self.assertRaises(KeyboardInterrupt, host.run, ECHO, "x" * 4_000_000)
            self.assertEqual(host.call(ECHO, 1), 1)
        asyncio.run(cancel_a_task())

    def test_a_ctrl_c_that_does_not_wake_the_main_thread(self):
        def interrupt(marker):
            wait_until(lambda: alive(marker))
            # So that the main thread is likely to be asleep.
            threading.Event().wait(0.1)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)

        # Neither a log nor the call's end may do the waking.
        quiet = TREE.replace("echo started; ", "").replace("200", "3600")
        with Host(args=["--timeout", "1h"]) as host:
            for wait in (
                lambda marker: host.run(quiet, marker),
                lambda marker: next(host.map(quiet, [marker])),
                lambda marker: host.run(TREE, marker, on_log=lambda _: asyncio.sleep(3600)),
            ):
                marker = new_marker()
                in_thread(interrupt, marker)
                self.assertRaises(KeyboardInterrupt, wait, marker)
                wait_until(lambda: not alive(marker))  # noqa: B023

    def test_a_forgotten_host_ends_and_is_reaped(self):
        self.assertEqual(Host().call(ECHO, 1), 1)
        wait_until(lambda: not children())
        text = """import asyncio
host = AsyncHost()
async def main():
    asked = threading.Event()
    task = asyncio.create_task(host.run(ASK, functions={"f": lambda _: [asked.set(), time.sleep(500)]}))
    await asyncio.to_thread(asked.wait)
asyncio.run(main())
print(*children())
"""
        with program(text) as parent:
            pid, stderr = parent.communicate()
        self.assertEqual((stderr, os.path.exists(f"/proc/{int(pid)}")), ("", False))

    def test_the_host_ends_with_its_parent(self):
        for number in (signal.SIGKILL, signal.SIGINT):
            marker = new_marker()
            # In two halves, to keep it off the parent's own command line.
            with program(
                f"Host().run(TREE, {marker[:9]!r} {marker[9:]!r}, on_log=lambda _: os.write(1, b'\\n'))"
            ) as it:
                it.stdout.readline()
                [pid] = children(it.pid)
                self.assertTrue(alive(marker))
                os.killpg(it.pid, number)
                self.assertEqual("KeyboardInterrupt" in it.communicate()[1], number == signal.SIGINT)
            wait_until(lambda: has_ended(pid) and not alive(marker))  # noqa: B023

    def test_a_forked_child_gets_its_own_host(self):
        text = """import warnings
warnings.simplefilter("ignore", DeprecationWarning)
with Host() as host:
    for n in range(2):
        if os.fork() == 0:
            print(host.call(ECHO, n), len(children()))
            sys.exit()
        os.wait()
        print(host.session("kept").exec("echo $((++COUNT))").output.strip(), flush=True)
"""
        with program(text) as parent:
            self.assertEqual(parent.communicate(), ("0 1\n1\n1 1\n2\n", ""))


class Servers(Case):
    def test_bad_arguments(self):
        urls = ["localhost:1", "ftp://localhost", f"http://me:{TOKEN}@localhost", f"http://localhost/?t={TOKEN}"]
        tokens = [None, "", f"{TOKEN}\n", f"{TOKEN}\r\nX: y"]
        for arguments in [*((url, TOKEN) for url in urls), *(("unix:none", each) for each in tokens), (None, TOKEN)]:
            with self.assertRaises(ValueError) as caught:
                Host(*arguments)
            self.assertNotIn(TOKEN, str(caught.exception))
        self.assertEqual(repr(Host("unix:none", TOKEN)), "<Host unix:none>")

    def test_a_refused_connection(self):
        with socket.socket() as bound:
            bound.bind(("127.0.0.1", 0))
            self.failed(Host(f"http://127.0.0.1:{bound.getsockname()[1]}", TOKEN).run(ECHO), "refused", retryable=True)

    def test_a_drain_and_a_death(self):
        path = folder() / "s"
        url = f"unix:{path}"
        with contextlib.ExitStack() as stack:
            first, _ = stack.enter_context(server(listen=url))
            host, servers = stack.enter_context(Host(url, TOKEN)), []
            self.failed(Host(url, "wrong").run(ECHO), "token", "denied")

            def deploy(n):
                first.terminate()
                wait_until(lambda: not host.run(ECHO).ok and not path.exists())
                servers.append(stack.enter_context(server(listen=url))[0])
                return host.call(ECHO, n + 1)

            self.assertEqual(host.call(ASK, 1, functions={"f": deploy}), 2)
            self.assertEqual(first.wait(), 0)
            outcome = host.run(TREE, new_marker(), on_log=lambda _: servers[0].kill())
            self.failed(outcome, "lost", retryable=True, started=True)

    def test_a_cell_tells_of_a_restart_but_not_of_a_new_connection(self):
        url = f"unix:{folder()}/s"
        with Host(url, TOKEN) as host:
            session = host.session("a")
            with server(listen=url):
                session.cell("total = 5")
                host._client._current.close()
                reply = session.cell("total")
                self.assertEqual((reply.value, reply.state_lost), (5, False))
            wait_until(lambda: not host._client._current.is_alive)
            with server(listen=url):
                self.assertEqual([session.cell("1").state_lost for _ in range(2)], [True, False])

    def test_tls_and_a_path_prefix(self):
        def proxy(stream):
            with server_tls().wrap_socket(stream, server_side=True) as front, socket.socket() as back:
                back.connect(("127.0.0.1", int(address.rpartition(":")[2])))
                back.sendall(front.recv(4096).replace(b"GET /my%20sandbox/", b"GET /"))
                while True:
                    source = front if front.pending() else select.select([front, back], [], [])[0][0]
                    if not (piece := source.recv(1 << 16)):
                        return
                    (back if source is front else front).sendall(piece)

        with server() as (_, address), listener(proxy) as port:
            url = f"https://localhost:{port}"
            with Host(f"{url}/my sandbox/", TOKEN, ssl_context=client_tls()) as host:
                text = "é" * 3_000_000
                self.assertTrue(host.call(ASK, text, functions={"f": lambda it: it}) == text)
            self.failed(Host(url, TOKEN).run(ECHO), "CERTIFICATE_VERIFY_FAILED")

    def test_a_hello_in_the_same_tls_record_as_the_headers(self):
        def serve(stream):
            with server_tls().wrap_socket(stream, server_side=True) as front:
                for answer in (hello(), frame("outcome", 1, {"ok": True, "started": True, "output": 7})):
                    front.recv(4096)
                    front.sendall(answer)

        with listener(serve) as port, Host(f"https://localhost:{port}", TOKEN, ssl_context=client_tls()) as host:
            self.assertEqual(host.call(ECHO), 7)

    def test_other_versions_and_other_servers(self):
        cases = [
            (b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n", "too old", False),
            (b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 2\r\n\r\nno", "status 502", True),
            (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}", "status 200", False),
            (b"SSH-2.0\r\n", "not answer in HTTP", False),
            (UPGRADED + b"nonsense\n", "not a frame", True),
            (hello(protocol=2), "version 9.0.0, speaks protocol 2", False),
        ]
        for answer, words, retryable in cases:
            with scripted(answer) as host:
                self.failed(host.run(ECHO), words, retryable=retryable)
        outcome = {"ok": True, "started": True, "output": 7, "new": 1, "usage": {"new": 1}}
        with scripted(hello(), frame("new", 0, 1) + frame("new", 1, 1) + frame("outcome", 1, outcome)) as host:
            self.assertEqual(host.call(ECHO), 7)

    def test_a_host_without_cells(self):
        error = {"kind": "invalid_request", "message": 'this host, version 0.1.0, does not know the frame "cell"'}
        with scripted(hello(), frame("outcome", 1, {"ok": False, "started": False, "error": error})) as host:
            self.assertRaisesRegex(HandlerError, "too old to run cells.*\nhint: upgrade", host.session("a").cell, "1")

    def test_silence_loses_a_server_but_not_a_private_host(self):
        with scripted(hello()) as remote, Host() as private:
            private.call(ECHO)
            with mock.patch.object(_connection, "SILENCE_SECONDS", 0.3):
                self.assertIn("silent", remote.run(ECHO).error.message)
                self.assertIs(private.call(ASK, functions={"f": lambda _: threading.Event().wait(0.4)}), False)
