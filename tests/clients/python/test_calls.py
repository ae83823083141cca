"""Both forms of the client, over both transports."""

import asyncio
import contextlib
import itertools
import os
import pickle
import signal
import sqlite3
import sys
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from handler_host import AsyncHost, HandlerError, Host, Named
from support import ASK, ECHO, TOKEN, TREE, alive, folder, in_thread, new_marker, server, wait_until


class Calls:
    @classmethod
    def setUpClass(cls):
        cls.stack = contextlib.ExitStack()
        cls.addClassCleanup(cls.stack.close)
        named = folder({"double.py": "def handler(n): return 2 * n"})
        cls.arguments = cls.reach(["--handlers", named], "concurrency = 64\n")
        cls.host = cls.stack.enter_context(Host(**cls.arguments))
        cls.host.call(ECHO)
        cls.async_host = AsyncHost(**cls.arguments)
        cls.stack.callback(lambda: asyncio.run(cls.async_host.close()))

    def refused(self, words, *args, **options):
        outcome = self.host.run(*args, **options)
        self.assertEqual((outcome.error.kind, outcome.started), ("invalid_request", False))
        self.assertIn(words, outcome.error.message)

    def test_values_survive(self):
        limit = sys.get_int_max_str_digits()
        for value in [None, "é\n😀\0", 2**64 + 1, {"n": [-(7**9000), 10**5000, 0.1, True]}, "x" * 3_000_000]:
            self.assertTrue(self.host.call(ASK, value, functions={"f": lambda it: [it]}) == [value])
        self.assertEqual((self.host.call(ECHO), sys.get_int_max_str_digits()), ({}, limit))

    def test_what_is_not_json_is_refused(self):
        loop = []
        loop.append(loop)
        for value in [float("nan"), [10**5000, float("inf")], "\ud800", {1}, loop]:
            self.refused("cannot be written as JSON", ECHO, value)
        for options in [{"timeout": 1}, {"grants": {"read": "/data"}}, {"secrets": {"A": 1}}, {"functions": {"f": 1}}]:
            self.assertRaises(TypeError, self.host.run, ECHO, **options)

    def test_a_computed_limit_is_rounded_up_and_a_mistake_is_named(self):
        self.assertEqual(self.host.call(ECHO, 1, timeout_ms=60.0005 * 1000, memory_bytes=0.25 * 2**30), 1)
        self.assertEqual(self.host.run(TREE, new_marker(), timeout_ms=0.2).error.kind, "timeout")
        self.refused("timeout_ms is -0.5, which is negative", ECHO, timeout_ms=-0.5)
        self.refused("cpu_ms is inf", ECHO, cpu_ms=float("inf"))
        for name, value in [("memory_bytes", "256MiB"), ("grace_ms", True), ("id", 42), ("reuse", True)]:
            self.assertRaisesRegex(TypeError, f"^{name} must be", self.host.run, ECHO, **{name: value})
        session = self.host.session(new_marker())
        self.assertEqual(session.exec("true", wait_ms=60_000.5).exit_code, 0)
        self.assertEqual(session.cell("1", timeout_ms=60_000.5).result(), 1)

    def test_an_error_has_the_details_and_pickles(self):
        with self.assertRaises(HandlerError) as caught:
            self.host.call("def handler(input):\n    print('before')\n    return input['sku']", id="mine")
        error = pickle.loads(pickle.dumps(caught.exception))
        self.assertEqual((error.kind, error.line, error.retryable), ("exception", 3, False))
        self.assertEqual((error.outcome.id, error.outcome.stdout), ("mine", "before\n"))
        self.assertIn("KeyError: 'sku' (line 3)", str(error))

    def test_options_files_and_logs(self):
        source = """import os, sys, rates
def main(n):
    print(os.environ["KEY"], file=sys.stderr)
    open("out.bin", "wb").write(open("in.bin", "rb").read() * n)
    return [rates.VAT, os.environ["MODE"], float("nan")]
"""
        logs = []
        options = {"files": {"in.bin": b"\xff\0"}, "modules": {"rates.py": "VAT = 25"}, "env": {"MODE": "test"}}
        options.update(secrets={"KEY": "a-long-secret"}, style="named", nan="null", workspace=None, on_log=logs.append)
        outcome = self.host.run(source, {"n": 2}, **options)
        self.assertEqual(outcome.result(), [25, "test", None])
        self.assertEqual([(file.path, file.data) for file in outcome.files], [("out.bin", b"\xff\0\xff\0")])
        self.assertEqual(("".join(logs), {log.stream for log in logs}), (outcome.stderr, {"stderr"}))
        self.assertNotIn("a-long-secret", outcome.stderr)

    def test_files_folders_plugins_and_names(self):
        source = "from lib.rates import VAT\ndef handler(n):\n    open('made', 'w').close()\n    return n * VAT"
        files = {"handler.py": source, "lib/rates.py": "VAT = 2", "one.mjs": "export const handler = (n) => n + 1"}
        left_out = [".git/index", "lib/__pycache__/a.pyc", "node_modules/a", "env/pyvenv.cfg"]
        steps, workspace = folder({**files, **dict.fromkeys(left_out, b"\xff")}), folder()
        self.assertEqual(self.host.call(Path(steps.name), 4, workspace=workspace), 8)
        self.assertTrue((workspace / "made").exists())
        self.assertEqual(asyncio.run(self.async_host.call(steps / "one.mjs", 1)), 2)
        self.refused("missing.py", steps / "missing.py")
        self.assertEqual(self.host.call(Named("double"), 4), 8)
        self.assertEqual([each["name"] for each in self.host.handlers()], ["double"])
        plugin = Path(os.environ["PLUGIN"])
        for handler in (plugin, plugin.read_bytes()):
            self.assertEqual(self.host.call(handler, {"items": []})["lines"], 0)

    def test_functions_run_in_the_calling_thread(self):
        with contextlib.closing(sqlite3.connect(":memory:")) as database:

            def plain(n):
                return database.execute("select ? + 1", [self.host.call(ECHO, n)]).fetchone()[0]

            async def later(n):
                await asyncio.sleep(0)
                return plain(n)

            for function in (plain, later):
                self.assertEqual(self.host.call(ASK, 1, functions={"f": function}), 2)
            self.assertEqual(next(self.host.map(ASK, [1], concurrency=1, functions={"f": plain})).output, 2)

    def test_the_blocking_form_works_inside_a_running_loop(self):
        async def notebook():
            return self.host.call(ASK, 1, functions={"f": lambda n: asyncio.sleep(0, n + 1)})

        self.assertEqual(asyncio.run(notebook()), 2)

    def test_a_functions_failure_reaches_the_handler(self):
        async def cancels_itself(_):
            raise asyncio.CancelledError

        def half_a_pair(_):
            raise LookupError("no \udc80")

        cases = {"LookupError: no \\udc80": half_a_pair, "not JSON": lambda _: {1}, "CancelledError": cancels_itself}
        for words, function in cases.items():
            self.assertIn(words, self.host.call(ASK, functions={"f": function}))
            self.assertIn(words, asyncio.run(self.async_host.call(ASK, functions={"f": function})))

    def test_slow_functions_hold_up_no_other_call(self):
        def meeting(count):
            barrier = threading.Barrier(count, timeout=50)
            return {"f": lambda n: [barrier.wait(), n][1]}

        async def many(functions):
            return await asyncio.gather(*(self.async_host.call(ASK, n, functions=functions) for n in range(34)))

        # More than asyncio's own executor ever has.
        self.assertEqual(asyncio.run(many(meeting(34))), list(range(34)))
        functions = meeting(3)
        with ThreadPoolExecutor(3) as pool:
            self.assertEqual(list(pool.map(lambda n: self.host.call(ASK, n, functions=functions), range(3))), [0, 1, 2])
        self.assertEqual([each.output for each in self.host.map(ASK, range(3), functions=functions)], [0, 1, 2])

    def test_a_function_ends_with_its_call(self):
        ended, release = [], threading.Event()
        self.addCleanup(release.set)
        # The handler leaves while it waits for the reply, once the function has told it to.
        source = """import os, threading, time
def leave():
    while not os.path.exists("leave"):
        time.sleep(0.01)
    os._exit(3)
def handler(path, context):
    threading.Thread(target=leave).start()
    context.call("f", path)
"""

        async def forever(path):
            try:
                Path(path, "leave").touch()
                await asyncio.sleep(200)
            finally:
                ended.append(path)

        def stuck(path):
            Path(path, "leave").touch()
            release.wait()

        def run(host, function):
            workspace = str(folder())
            return host.run(source, workspace, workspace=workspace, functions={"f": function})

        async def both():
            self.assertEqual((await run(self.async_host, forever)).exit_code, 3)
            self.assertEqual((await run(self.async_host, stuck)).exit_code, 3)
            self.assertEqual(len(ended), 2)

        self.assertEqual(run(self.host, forever).exit_code, 3)
        asyncio.run(both())

    def test_map_is_ordered_bounded_and_lazy(self):
        running, counts = set(), []

        async def watch(n):
            running.add(n)
            counts.append(len(running))
            await asyncio.sleep(0.1 if n == 0 else 0.005)
            running.remove(n)
            return n

        def inputs():
            return itertools.chain([0, float("nan")], range(2, 12))

        async def collect():
            return [each async for each in self.async_host.map(ASK, inputs(), concurrency=2, functions={"f": watch})]

        for outcomes in (
            list(self.host.map(ASK, inputs(), concurrency=2, functions={"f": watch})),
            asyncio.run(collect()),
        ):
            self.assertEqual([each.output for each in outcomes], [0, None, *range(2, 12)])
            self.assertEqual(outcomes[1].error.kind, "invalid_request")
        self.assertLessEqual(max(counts), 2)
        with contextlib.closing(self.host.map(ECHO, itertools.count(), concurrency=2)) as endless:
            self.assertEqual(next(endless).output, 0)
        self.assertRaises(ValueError, self.host.map, ECHO, [], concurrency=0)

    def test_an_async_map_yields_while_its_inputs_wait(self):
        async def crawl():
            found, seen = asyncio.Queue(), []

            async def inputs():
                yield 1
                while (n := await found.get()) < 8:
                    yield n

            async for outcome in self.async_host.map(Named("double"), inputs()):
                seen.append(outcome.output)
                found.put_nowait(outcome.output)
            return seen

        self.assertEqual(asyncio.run(asyncio.wait_for(crawl(), 60)), [2, 4, 8])

    def test_an_exception_from_the_inputs_follows_the_earlier_outcomes(self):
        seen = []

        async def collect():
            async for outcome in self.async_host.map(ECHO, map(int, "12x4")):
                seen.append(outcome)

        self.assertRaisesRegex(ValueError, "'x'", seen.extend, self.host.map(ECHO, map(int, "12x4")))
        self.assertRaisesRegex(ValueError, "'x'", asyncio.run, collect())
        self.assertEqual([each.output for each in seen], [1, 2, 1, 2])

    def test_closing_the_host_ends_a_map(self):
        async def close_early():
            async with AsyncHost(**self.arguments) as host:
                async for _ in host.map(ECHO, range(100), concurrency=2):
                    await host.close()

        with Host(**self.arguments) as host, self.assertRaisesRegex(HandlerError, "closed"):
            for _ in host.map(ECHO, range(100), concurrency=2):
                host.close()
        self.assertRaisesRegex(HandlerError, "closed", asyncio.run, close_early())

    def test_ctrl_c_kills_the_tree(self):
        def interrupt(marker, count):
            wait_until(lambda: alive(marker) >= count)
            os.kill(os.getpid(), signal.SIGINT)

        for count, start in enumerate(
            [lambda it: self.host.run(TREE, it), lambda it: list(self.host.map(TREE, [it] * 20, concurrency=2))], 1
        ):
            marker = new_marker()
            in_thread(interrupt, marker, count)
            self.assertRaises(KeyboardInterrupt, start, marker)
            wait_until(lambda: not alive(marker))  # noqa: B023
            self.assertEqual(self.host.call(ECHO, 1), 1)

    def test_cancelling_a_task_kills_the_tree(self):
        async def mapped(source, marker, **options):
            async for _ in self.async_host.map(source, [marker] * 20, concurrency=2, **options):
                pass

        async def cancel(start):
            marker, started = new_marker(), asyncio.Event()
            task = asyncio.create_task(start(TREE, marker, on_log=lambda _: started.set()))
            await asyncio.wait_for(started.wait(), 60)
            self.assertTrue(alive(marker))
            task.cancel()
            with self.assertRaises(asyncio.CancelledError):
                await task
            wait_until(lambda: not alive(marker))
            self.assertEqual(await self.async_host.call(ECHO, 1), 1)

        asyncio.run(cancel(self.async_host.run))
        asyncio.run(cancel(mapped))

    def test_an_exception_from_on_log_cancels_the_call(self):
        for run in (self.host.run, lambda *args, **options: asyncio.run(self.async_host.run(*args, **options))):
            marker = new_marker()
            self.assertRaises(ZeroDivisionError, run, TREE, marker, on_log=lambda _: 1 / 0)
            wait_until(lambda: not alive(marker))  # noqa: B023

    def test_sessions_and_the_check(self):
        async def use(host):
            async def got(value):
                return await value if host is self.async_host else value

            name = type(host).__name__
            shell = host.session(name)
            await got(shell.start())
            self.assertEqual((await got(shell.exec("read -r NAME"))).state, "waiting_for_input")
            await got(shell.input(resize=(90, 30)))
            await got(shell.input(b"Ada\n"))
            while (await got(shell.output())).state != "done":
                pass
            self.assertEqual((await got(shell.exec("echo $NAME; stty size"))).output.split(), ["Ada", "30", "90"])
            await got(shell.clear())
            await got(shell.append("a note"))
            self.assertIn("a note", "".join((await got(shell.lines(-5)))["lines"]))
            await got(shell.reset())
            self.assertEqual((await got(shell.status()))["state"], "running")
            self.assertIn(name, [each["name"] for each in await got(host.sessions())])
            self.assertEqual((await got(shell.stop()))["state"], "done")
            for wrong in (f"{name}?x", f"{name}/lines", ""):
                with self.assertRaises(HandlerError):
                    await got(host.session(wrong).status())
            self.assertTrue((await got(host.check("python")))["ok"])
            with self.assertRaisesRegex(HandlerError, "python&runtime=wasi"):
                await got(host.check("python&runtime=wasi"))

        asyncio.run(use(self.host))
        asyncio.run(use(self.async_host))


class Private(Calls, unittest.TestCase):
    @classmethod
    def reach(cls, args, settings):
        return {"args": [*args, "--config", folder({"a.toml": settings}) / "a.toml"]}

    def test_paths_may_be_relative(self):
        data, workspace = folder({"a.txt": "text"}), folder()
        source = "import shutil\ndef handler(path): shutil.copy(path, 'b.txt')"
        self.host.call(
            source, str(data / "a.txt"), grants={"read": [f"{workspace.name}/../{data.name}"]}, workspace=workspace.name
        )
        self.assertEqual((workspace / "b.txt").read_text(), "text")
        self.assertFalse(self.host.run(ECHO, workspace="").started)


class Remote(Calls, unittest.TestCase):
    @classmethod
    def reach(cls, args, settings):
        settings += f"grantable.write = ['{Path.cwd()}']"
        _, address = cls.stack.enter_context(server(*args, "--config", folder({"a.toml": settings}) / "a.toml"))
        return {"url": f"http://{address}", "token": TOKEN}

    def test_a_folder_that_cannot_be_sent_is_refused(self):
        self.refused("logo.png is not UTF-8", folder({"handler.py": ECHO, "logo.png": b"\xff"}))
        self.refused("no handler.* file", folder())
        self.refused("cannot tell the language", folder({"a.txt": ""}) / "a.txt")
        both = folder({"handler.py": ECHO, "handler.js": ""})
        self.refused("handler.py or handler.js", both)
        self.assertEqual(self.host.call(both, 1, language="py"), 1)
        for target, words in [
            (both / "handler.js", "link leads out"),
            (".", "link leads to a folder"),
            ("link", "link"),
        ]:
            steps = folder({"handler.py": ECHO})
            (steps / "link").symlink_to(target)
            self.refused(words, steps)
