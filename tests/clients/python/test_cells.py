"""Cells, in both forms of the client and over both transports."""

import asyncio
import contextlib
import os
import signal
import threading
import unittest

from handler_host import AsyncHost, HandlerError, Host
from support import TOKEN, new_marker, server

SHOW = """class Picture:
    def _repr_png_(self): return b"\\x89PNG" + bytes([self.n])
    def __repr__(self): return f"picture {self.n}"
    def __init__(self, n): self.n = n
print("out")
display(Picture(1))
Picture(2)
"""
CATCH = "try:\n    said = f(1)\nexcept context.HostFunctionError as error:\n    said = str(error)\nsaid"
SLEEP = "import time\nkept = 6\nprint('started', flush=True)\ntime.sleep(200)"


def ctrl_c(log):
    if "started" in log:
        os.kill(os.getpid(), signal.SIGINT)


class Cells:
    @classmethod
    def setUpClass(cls):
        cls.stack = contextlib.ExitStack()
        cls.addClassCleanup(cls.stack.close)
        arguments = cls.reach()
        cls.host, cls.async_host = cls.stack.enter_context(Host(**arguments)), AsyncHost(**arguments)
        cls.stack.callback(lambda: asyncio.run(cls.async_host.close()))
        cls.session, cls.async_session = cls.host.session(new_marker()), cls.async_host.session(new_marker())

    def test_the_state_lasts_through_an_error(self):
        self.assertIsNone(self.session.cell("import os\nn = 2 ** 70").result())
        failed = self.session.cell("print('before')\n{}['sku']")
        self.assertEqual((failed.state, failed.error.type, failed.error.line), ("done", "KeyError", 2))
        with self.assertRaises(HandlerError) as raised:
            failed.result()
        self.assertEqual((raised.exception.kind, raised.exception.outcome.stdout), ("exception", "before\n"))
        reply = self.session.cell("[n + 1, os.environ['WHO']]", env={"WHO": "me"})
        self.assertEqual((reply.value, reply.text), ([2**70 + 1, "me"], f"[{2**70 + 1}, 'me']"))
        self.assertFalse(reply.state_lost)

    def test_logs_and_displays_come_in_order(self):
        seen = []
        reply = self.session.cell(SHOW, on_log=seen.extend, on_display=seen.append)
        self.assertEqual(seen, [*"out\n", *reply.displays])
        self.assertEqual([each.png for each in reply.displays], [b"\x89PNG\x01", b"\x89PNG\x02"])
        self.assertEqual([each.text for each in reply.displays], ["picture 1", "picture 2"])
        self.assertIsNone(self.session.cell("display(1)").displays[0].png)

    def test_functions_get_one_input_in_the_calling_thread(self):
        async def later(value):
            await asyncio.sleep(0)
            return -value

        functions = {"f": lambda it: [it], "later": later, "thread": lambda _: threading.get_ident()}
        reply = self.session.cell("[f(), f(1), f(1, 2), f(a=1), later(2 ** 80), thread()]", functions=functions)
        self.assertEqual(reply.result(), [[None], [1], [[1, 2]], [{"a": 1}], -(2**80), threading.get_ident()])

    def test_a_functions_failure_is_raised_in_the_cell(self):
        for function, words in [(lambda n: n // 0, "ZeroDivisionError"), (lambda n: {n}, "result is not JSON")]:
            self.assertIn(words, self.session.cell(CATCH, functions={"f": function}).result())
            self.assertIn(words, asyncio.run(self.async_session.cell(CATCH, functions={"f": function})).result())

    def test_async_calls_are_open_at_once_and_end_with_their_cell(self):
        async def main():
            arrived, all_here, ended = [], asyncio.Event(), asyncio.Semaphore(0)

            async def meet(n):
                arrived.append(n)
                if len(arrived) == 5:
                    all_here.set()
                await all_here.wait()
                return 10 * n

            async def never(_):
                try:
                    await meet(0)
                    await asyncio.Event().wait()
                finally:
                    ended.release()

            code = "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(5)\n"
            code += "pool.submit(never), pool.submit(never)\nlist(pool.map(meet, [1, 2, 3]))"
            functions = {"meet": meet, "never": never}
            reply = await self.async_session.cell(code, functions=functions, timeout_ms=60_000)
            self.assertEqual(reply.result(), [10, 20, 30])
            for _ in range(2):
                await asyncio.wait_for(ended.acquire(), 60)

        asyncio.run(main())

    def test_ctrl_c_and_a_time_limit_keep_the_state(self):
        self.assertRaises(KeyboardInterrupt, self.session.cell, SLEEP, on_log=ctrl_c)
        self.assertEqual(self.session.cell("kept += 1\ntime.sleep(200)", timeout_ms=1000).error.kind, "timeout")
        self.assertEqual(self.session.cell("kept").result(), 7)

    def test_cancelling_a_task_keeps_the_state(self):
        async def main():
            started = asyncio.Event()
            task = asyncio.create_task(self.async_session.cell(SLEEP, on_log=lambda _: started.set()))
            await asyncio.wait_for(started.wait(), 60)
            task.cancel()
            with self.assertRaises(asyncio.CancelledError):
                await task
            return await self.async_session.cell("kept")

        self.assertEqual(asyncio.run(main()).result(), 6)

    def test_refusals(self):
        self.assertRaisesRegex(HandlerError, "cannot be in shell", self.session.cell, "true", language="shell")
        self.assertRaisesRegex(HandlerError, "name of a session", self.host.session("a/b").cell, "1")
        for options in [{"timeout": 1}, {"files": {}}, {"on_display": 1}, {"packages": "pandas"}]:
            self.assertRaises(TypeError, self.session.cell, "1", **options)


class Private(Cells, unittest.TestCase):
    reach = dict

    def test_a_loss_that_ctrl_c_hid_is_told_by_the_next_cell(self):
        session = self.host.session(new_marker())
        stubborn = f"import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n{SLEEP}"
        self.assertRaises(KeyboardInterrupt, session.cell, stubborn, on_log=ctrl_c)
        self.assertEqual([session.cell("1").state_lost for _ in range(2)], [True, False])


class Remote(Cells, unittest.TestCase):
    @classmethod
    def reach(cls):
        return {"url": f"http://{cls.stack.enter_context(server())[1]}", "token": TOKEN}

    def test_packages_need_the_operators_leave(self):
        self.assertEqual(self.session.cell("1", packages=["left-pad"]).error.kind, "denied")
