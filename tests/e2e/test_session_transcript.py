"""Transcripts, their index and their subscribers."""

import random
import resource

import pytest
from conftest import wait_until
from serving import Server
from sessions import Session, text_of, until_text


@pytest.fixture(scope="module")
def server(make_module_handler):
    return Server(make_module_handler())


def folder(session):
    return session.server.runner.data / "sessions" / session.name


def test_any_range_of_non_blank_lines(server):
    session = Session(server)
    session.run(r"seq 0 49999 | sed 's/$/\n \n\x1b[0m/'; yes '' | head -200000; seq 50000 59999; printf 'x\r60000'")
    chance = random.Random(1)
    for offset, limit in [(0, 1), (49_990, 20), (59_999, 9), (70_000, 5), (5, 0)] + [
        (chance.randrange(60_000), chance.randrange(3000)) for _ in range(30)
    ]:
        expected = [str(number) for number in range(offset, min(offset + limit, 60_001))]
        assert session.lines(offset, limit) == {"lines": expected, "offset": offset, "total": 60_001}
    assert session.lines(-2)["lines"] == ["59999", "60000"]


def test_a_transcript_survives_sigkill_and_a_bad_index_is_rebuilt(handler):
    first = Server(handler)
    session = Session(first)
    session.run("seq 0 99999")
    first.process.kill()
    first.process.wait()
    session.server = Server(handler)
    log, index = folder(session) / "output.log", folder(session) / "output.index"
    assert log.read_text().startswith("handler-transcript 1 ")
    assert folder(session).stat().st_mode & 0o077 == 0
    good = index.read_bytes()
    middle = len(good) // 2
    for damaged in [good, b"", good[:middle], good[:16] + bytes(middle) + good[16 + middle :], good + b"x" * 48, None]:
        index.unlink() if damaged is None else index.write_bytes(damaged)
        assert session.lines(30_000, 2) == {"lines": ["30000", "30001"], "offset": 30_000, "total": 100_000}
        assert index.read_bytes().startswith(good)

    log.write_bytes(log.read_bytes().replace(b"\n5\r\n", b"\n", 1))
    assert session.lines(30_000, 1) == {"lines": ["30001"], "offset": 30_000, "total": 99_999}
    session.run("echo more")
    assert session.lines(-2)["lines"] == ["99999", "more"]


def test_a_newer_format_is_left_alone(server):
    session = Session(server)
    folder(session).mkdir(parents=True)
    (folder(session) / "output.log").write_text(newer := "handler-transcript 2 " + "x" * 200)
    assert session.run("echo works") == "works\n"
    assert "newer format" in session.status()["transcript_error"]
    assert "newer format" in session.call("GET", "/lines", status=503)["error"]["message"]
    assert (folder(session) / "output.log").read_text() == newer
    session.call("DELETE", "/lines")
    session.run("echo recorded")
    assert session.lines()["lines"] == ["recorded"]


def test_a_subscriber_resumes_from_any_event_with_no_gap_or_repeat(server):
    session = Session(server)
    live = session.events()
    session.run("""for n in {1..5}; do printf '{"n": '; sleep 0.02; echo "$n}"; echo é$n; done""")
    session.call("POST", "/lines", {"text": '{"silent": true}'})
    session.run("echo end")
    whole = [event for event in until_text(live, "end\r\n") if event[2]]

    def flat(events):
        return "".join(data.get("text", f"<{data}>") for name, data, _ in events if name != "status")

    assert flat(whole) == "".join(f"{{\"n\": {n}}}\r\n<{{'n': {n}}}>é{n}\r\n" for n in range(1, 6)) + "end\r\n"
    for at, (_, _, id) in enumerate(whole):
        if "end\r\n" in flat(rest := whole[at + 1 :]):
            assert flat(until_text(session.events(id), "end\r\n")) == flat(rest)
    assert flat(until_text(session.events("0"), "end\r\n")) == flat(whole)


def test_a_subscriber_that_reads_nothing_blocks_nothing_and_misses_nothing(server):
    session = Session(server)
    slow = session.events()
    session.run("seq -f '%099.0f' 200000; echo end")
    assert text_of(until_text(slow, "end\r\n")).split()[:-1] == [f"{number:099}" for number in range(1, 200_001)]


def test_silent_records_and_clearing(server):
    session = Session(server)
    events = session.events()
    session.begin("printf started; read -rs; echo ' on'")
    assert session.call("POST", "/lines", {"lines": ["note one", "note two"]})["total"] == 3
    session.input(data="\n")
    assert session.read_until("\n") == " on\n"
    assert session.lines()["lines"] == ["started", "note one", "note two", " on"]
    assert text_of(until_text(events, "on\r\n")) == "started on\r\n"
    assert session.call("DELETE", "/lines")["total"] == 0
    session.run("echo after")
    assert session.lines()["lines"] == ["after"]
    assert text_of(until_text(events, "after\r\n")) == "after\r\n"
    assert [name for name, _, _ in until_text(session.events("0"), "after")] == ["status", "gap", "output"]


def test_sessions_mirror_whole_lines_into_one_transcript(server):
    mirror, one, two = Session(server), Session(server), Session(server)
    one.start(mirror=mirror.name)
    two.start(mirror=mirror.name)
    one.begin("printf started; read -rs; echo ' one'")
    two.run("echo two")
    one.input(data="\n")
    one.read_until("one\n")
    two.exec(None, "reset")
    two.run("printf again")
    assert mirror.lines()["lines"] == ["two", "started one", "again"]
    assert two.lines()["lines"] == ["two", "again"]
    one.start(400, mirror=one.name)


def test_the_cap_drops_the_oldest_lines(handler):
    session = Session(Server(handler, settings='[sessions]\nmax_transcript = "200KB"'))
    session.run("seq 0 999999")
    assert sum(file.stat().st_size for file in folder(session).iterdir()) <= 200_000
    page = session.lines(0, 100_000)
    assert page["total"] == 1_000_000 and 970_000 < page["offset"] < 990_000
    assert page["lines"] == [str(number) for number in range(page["offset"], 1_000_000)]


def test_a_disk_that_takes_nothing_does_not_block_the_terminal(handler):
    # To the writer, a limit on file size is a full disk. The shell starts first, so that it has no such limit.
    handler.prefix = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "-"]
    session = Session(Server(handler))
    session.run("echo before")
    pid, unlimited = session.server.process.pid, resource.RLIM_INFINITY
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (150, unlimited))
    assert session.run("seq -f '%099.0f' 300000; echo end").endswith("end\n")
    assert "too large" in session.status()["transcript_error"]
    assert session.call("POST", "/lines", {"text": "x" * 99}, 503)["error"]["kind"] == "unavailable"
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    session.run("echo after")
    before, note, after = session.lines()["lines"]
    assert (before, after) == ("before", "after") and "could not be recorded" in note
    wait_until(lambda: session.status()["transcript_error"] is None)
