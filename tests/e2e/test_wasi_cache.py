"""Assembling an engine and keeping it. These use the JavaScript engine, which is the quicker to assemble."""

import json
import os
import shutil

import pytest
from conftest import wait_until

CALL = ("run", "--json", "--runtime", "wasi", "--lang", "node", "-e", "const handler = () => 7", "--cache-dir")


def assembles(handler, cache, *flags, **options):
    """Makes a call that must succeed, and says whether it had to assemble the engine."""
    done = handler(*CALL, cache, *flags, **options)
    assert json.loads(done.stdout)["output"] == 7, done.stdout
    return "compiling" in done.stderr


@pytest.fixture(scope="module")
def warmed(make_module_handler):
    handler = make_module_handler()
    done = handler("warm", "js", "--cache-dir", "cache")
    assert (done.returncode, done.stdout) == (0, "") and "ready" in done.stderr
    return handler.cwd / "cache"


def copy_of(warmed, handler):
    cache = shutil.copytree(warmed, handler.cwd / "cache")
    for path in (cache, *cache.rglob("*")):
        handler.own(path)
    return cache


def engine_in(cache):
    (engine,) = cache.glob("wasi/javascript-*.cwasm")
    return engine


def test_a_warmed_cache_is_private_and_holds_only_the_engine(warmed):
    assert sorted(path.suffix for path in warmed.glob("wasi/*")) == [".checked", ".cwasm"]
    assert [path for path in warmed.rglob("*") if path.stat().st_mode & 0o077] == []


def test_two_first_uses_assemble_once_and_off_the_clock(handler):
    calls = [handler.start(*CALL, "cache", "--timeout", "400ms") for _ in range(2)]
    streams = [call.communicate(timeout=300) for call in calls]
    assert [json.loads(stdout)["output"] for stdout, _ in streams] == [7, 7]
    assert sum("compiling" in stderr for _, stderr in streams) == 1


def test_an_interrupted_assembly_leaves_nothing_in_the_way(handler):
    first = handler.start(*CALL, "cache")
    wait_until(lambda: list(handler.cwd.glob("cache/wasi/*.lock")))
    first.kill()
    first.wait()
    assert assembles(handler, "cache")
    assert sorted(path.suffix for path in handler.cwd.glob("cache/wasi/*")) == [".checked", ".cwasm"]


def flip_a_byte_and_hide_it(engine):
    before, contents = engine.stat(), bytearray(engine.read_bytes())
    contents[len(contents) // 3] ^= 1
    engine.write_bytes(contents)
    os.utime(engine, ns=(before.st_atime_ns, before.st_mtime_ns))


def give_it_another_key(engine):
    contents = bytearray(engine.read_bytes())
    contents[-10] ^= 1
    engine.write_bytes(contents)


@pytest.mark.parametrize(
    "damage",
    [flip_a_byte_and_hide_it, give_it_another_key, lambda file: os.truncate(file, 9), lambda file: file.chmod(0o666)],
    ids=["flipped", "stale", "truncated", "writable-by-others"],
)
def test_an_engine_that_cannot_be_trusted_is_replaced(handler, warmed, damage):
    cache = copy_of(warmed, handler)
    assert not assembles(handler, cache)
    damage(engine_in(cache))
    assert assembles(handler, cache)
    assert not assembles(handler, cache)


def test_a_read_only_cache_serves_what_it_has_and_is_otherwise_done_without(make_handler, warmed):
    handler = make_handler("user")
    cache, empty = copy_of(warmed, handler), handler.mkdir("empty")
    for path in (cache, *cache.rglob("*"), empty):
        path.chmod(0o500)
    assert not assembles(handler, cache, env={"TMPDIR": empty, "PATH": ""})
    assert handler("warm", "node", "--cache-dir", cache).returncode == 0
    assert assembles(handler, empty)
    refused = handler("warm", "--cache-dir", empty)
    assert refused.returncode == 3 and "Permission denied" in refused.stderr


def test_a_cache_that_others_can_write_to_is_not_used(handler, warmed):
    cache = copy_of(warmed, handler)
    (cache / "wasi").chmod(0o777)
    done = handler(*CALL, cache)
    assert json.loads(done.stdout)["output"] == 7 and "other users can write to it" in done.stderr


def test_a_call_in_a_process_leaves_the_engines_alone(handler):
    assert handler.python("def handler(input): return 7", "--cache-dir", "cache")["output"] == 7
    assert not (handler.cwd / "cache/wasi").exists()
