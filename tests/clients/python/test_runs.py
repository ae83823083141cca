"""Submitted runs, the history, and the fields for a shared server, in both forms."""

import asyncio
import contextlib
import unittest
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

from handler_host import AsyncHost, HandlerError, Host
from support import ECHO, TOKEN, folder, server, wait_until

ACME_TOKEN = "a-token-for-the-tenant-acme"
ODD = "a/b?c=d&e+f%2F#g"
SLEEP = "import time\ndef handler(input): time.sleep(200)"
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Runs(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        stack = contextlib.ExitStack()
        cls.addClassCleanup(stack.close)
        root = folder({"token": ACME_TOKEN})
        (root / "settings").write_text(f"[serve]\nrecord_calls = true\n[tenants.acme]\ntoken_file = '{root}/token'")
        _, address = stack.enter_context(server("--config", root / "settings"))
        cls.url = f"http://{address}"
        cls.host, cls.acme = (stack.enter_context(Host(cls.url, token)) for token in (TOKEN, ACME_TOKEN))

    def test_labels_and_the_trace_reach_the_handler(self):
        source = "def handler(input, context): return [context.labels, context.traceparent, context.tracestate]"
        seen = self.host.call(source, id="plain", labels={"a": "é"}, traceparent=TRACE, tracestate="a=b")
        self.assertEqual(seen, [{"a": "é"}, TRACE, "a=b"])
        wait_until(lambda: list(self.host.history(labels={"a": "é"})))
        with self.assertRaisesRegex(HandlerError, "was not submitted"):
            self.host.wait("plain")

    def test_the_processor_time_is_limited(self):
        self.assertEqual(self.host.run("while True: pass", cpu_ms=50).error.type, "CpuLimit")

    def test_a_run_outlives_its_connection(self):
        source = "def handler(n):\n    open('out', 'w').write('x')\n    return n + 1"
        with Host(self.url, TOKEN) as first:
            run = first.submit(source, 10**30, id=ODD)
        self.assertEqual((run.id, run.state), (ODD, "queued"))
        outcome = self.host.wait(ODD)
        self.assertEqual((outcome.result(), outcome.files[0].data), (10**30 + 1, b"x"))
        record = self.host.get_run(ODD)
        self.assertEqual((record.state, record.ok, record.outcome), ("done", True, outcome))
        self.assertTrue(record.created_at <= record.ended_at <= datetime.now().astimezone())
        self.assertEqual(self.host.submit(source, 10**30, id=ODD).state, "done")
        with self.assertRaisesRegex(HandlerError, "IdInUse"):
            self.host.submit(source, 1, id=ODD)

    def test_what_is_refused(self):
        for options in [{"functions": {"f": print}}, {"on_log": print}]:
            with self.assertRaisesRegex(TypeError, "neither functions nor on_log"):
                self.host.submit(ECHO, **options)
        for id, words in [("missing", "no stored run"), ("", "is empty"), ("\ud800", "surrogate")]:
            with self.assertRaisesRegex(HandlerError, words):
                self.host.wait(id)
        for filters, words in [({"labels": {"a=b": "c"}}, "holds a `=`"), ({"since": "today"}, "a time in UTC")]:
            with self.assertRaisesRegex(HandlerError, words):
                next(self.host.history(**filters))
        with self.assertRaisesRegex(TypeError, "'label'"):
            next(self.host.history(label="a=b"))

    def test_the_history_is_filtered_and_paged(self):
        labels = {"odd &key": ODD + " é"}
        ids = [self.host.submit(ECHO, labels=labels).id for _ in range(3)][::-1]

        def listed(**filters):
            return [record.id for record in self.host.history(labels=labels, **filters)]

        middle = self.host.get_run(ids[1]).created_at.astimezone(timezone(timedelta(hours=5)))
        self.assertEqual(listed(page_size=2), ids)
        self.assertEqual(listed(since=middle) + listed(until=middle), ids)
        self.assertEqual(listed(since=middle)[:2], ids[:2])
        self.assertEqual([listed(handler="echo"), listed(tenant="acme"), listed(tenant="")], [[], [], ids])
        with Host(self.url, TOKEN) as host:
            records = host.history(labels=labels, page_size=1)
            next(records)
        with self.assertRaisesRegex(HandlerError, "closed"):
            next(records)

    def test_a_tenant_has_runs_of_its_own(self):
        self.acme.submit(SLEEP, id="mine")
        self.assertEqual([(each.id, each.tenant) for each in self.acme.history()], [("mine", "acme")])
        self.assertIsNone(self.host.get_run("mine", tenant="acme", wait_ms=1).outcome)
        with self.assertRaisesRegex(HandlerError, "only the operator"):
            self.acme.cancel("mine", tenant="")
        self.assertEqual([self.host.cancel("mine"), self.host.cancel("mine", tenant="acme")], [False, True])
        self.assertEqual(self.acme.wait("mine").error.kind, "cancelled")

    def test_the_asyncio_form(self):
        async def main():
            async with AsyncHost(args=["--data", folder()]) as host:
                project = folder({"handler.py": "from lib import handler", "lib.py": ECHO})
                first, second = await host.submit(project, 2**70), await host.submit(SLEEP)
                self.assertEqual((await host.wait(first.id)).result(), 2**70)
                with self.assertRaises(asyncio.TimeoutError):
                    await asyncio.wait_for(host.wait(second.id), 0.05)
                self.assertEqual([await host.cancel(each.id) for each in (first, second)], [False, True])
                self.assertEqual((await host.get_run(second.id, wait_ms=60_000)).error_kind, "cancelled")
                self.assertEqual([each.id async for each in host.history(page_size=1)], [second.id, first.id])

        asyncio.run(main())

    def test_a_wait_outlasts_a_restart(self):
        data, settings = folder(), folder({"settings": "concurrency = 1"}) / "settings"
        with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
            with server("--config", settings, data=data) as (process, address):
                host = stack.enter_context(Host(f"http://{address}", TOKEN))
                running, queued = host.submit(SLEEP).id, host.submit(ECHO, 7).id
                waits = [pool.submit(host.wait, running), pool.submit(asyncio.run, wait_at(address, queued))]
                wait_until(lambda: host.get_run(running).state == "running")
                process.kill()
            with server(listen=address, data=data):
                self.assertEqual([waits[0].result().error.type, waits[1].result().output], ["Interrupted", 7])


async def wait_at(address, id):
    async with AsyncHost(f"http://{address}", TOKEN) as host:
        return await asyncio.wait_for(host.wait(id), 60)
