"""The asynchronous SDK, which has transports and a kind of watch of its own."""

import asyncio

import e2b
import pytest
from conftest import IS_NEWEST
from e2b_code_interpreter import AsyncSandbox


async def code(box):
    await box.run_code("x = 6")
    assert [each.text for each in await asyncio.gather(*(box.run_code(f"x * {n}") for n in (1, 7)))] == ["6", "42"]
    context = await box.create_code_context(language="javascript")
    assert (await box.run_code("throw new RangeError('far')", context=context)).error.name == "RangeError"
    await box.restart_code_context(context)
    await box.remove_code_context(context)
    assert [each.language for each in await box.list_code_contexts()] == ["python"]


async def commands(box):
    assert (await box.commands.run("echo hi")).stdout == "hi\n"
    running = await box.commands.run("head -n 1", background=True, stdin=True)
    await running.disconnect()
    assert [each.pid for each in await box.commands.list()] == [running.pid]
    running = await box.commands.connect(running.pid)
    await box.commands.send_stdin(running.pid, "line\n")
    assert (await running.wait()).stdout == "line\n"
    with pytest.raises(e2b.TimeoutException):
        await box.commands.run("sleep 200", timeout=0.3)
    shown = []
    terminal = await box.pty.create(e2b.PtySize(rows=20, cols=70), on_data=shown.append)
    if IS_NEWEST:
        async with box.pty.stream_input(terminal.pid) as keys:
            await keys.send("stty size; exit\n")
            await terminal.wait()
    else:
        await box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        await terminal.wait()
    assert b"20 70\r\n" in b"".join(shown)


async def files(box):
    await box.files.make_dir("watched")
    events = asyncio.Queue()
    watch = await box.files.watch_dir("watched", events.put_nowait)
    await box.files.write("watched/a", b"\0\xff")
    first = await events.get()
    assert (first.name, first.type.value) == ("a", "create")
    await watch.stop()
    assert await box.files.read("watched/a", format="bytes") == b"\0\xff"
    assert [entry.size for entry in await box.files.list("watched")] == [2]


def test_everything():
    async def main():
        box = await AsyncSandbox.create(metadata={"kind": "async"})
        [info] = await AsyncSandbox.list(e2b.SandboxQuery(metadata={"kind": "async"})).next_items()
        again = await AsyncSandbox.connect(info.sandbox_id)
        await again.set_timeout(200)
        for part in (code, commands, files):
            await part(again)
        assert (await box.is_running(), await box.kill(), await box.is_running()) == (True, True, False)

    asyncio.run(asyncio.wait_for(main(), 120))
