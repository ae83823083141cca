"""`handler run --lines`."""

import fcntl
import json
import os
import subprocess
import termios
import threading

import pytest
from conftest import wait_until

ECHO = "def handler(input): return input"
BOTH = pytest.mark.parametrize("reuse", [(), ("--reuse",)], ids=["fresh", "reuse"])


def lines(source, *flags, language="python"):
    return ("run", "--lines", "--lang", language, "-e", source, *flags)


def values(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@BOTH
def test_results_keep_their_order(handler, reuse):
    source = "import time\ndef handler(n): time.sleep(n % 7 / 200); return n * 2"
    done = handler(*lines(source, *reuse), input="".join(f"{n}\n" for n in range(100)))
    assert (done.returncode, values(done), done.stderr) == (0, list(range(0, 200, 2)), "")
    assert handler.leftovers() == []


@BOTH
def test_node_lines(handler, reuse):
    done = handler(*lines("const handler = async (i) => i + 1", *reuse, language="node"), input="1\n2\n3")
    assert done.stdout == "2\n3\n4\n"


def test_lines_run_in_parallel(handler):
    source = """
import os, time
def handler(n):
    open(str(n), "w")
    while len(os.listdir()) < 6: time.sleep(0.01)
    return n
"""
    done = handler(*lines(source, "--jobs", "6", "--workspace", "."), input="1\n2\n3\n4\n5\n6\n")
    assert values(done) == [1, 2, 3, 4, 5, 6]


def test_state_carries_over_only_with_reuse_and_not_past_a_failure(handler):
    source = "seen = []\ndef handler(n): seen.append(n); 1 / n; return len(seen)"
    counts = {}
    for reuse in [(), ("--reuse",)]:
        done = handler(*lines(source, "-j1", *reuse), input="1\n1\n0\n1\n")
        counts[reuse] = [value for value in values(done) if isinstance(value, int)]
    assert counts == {(): [1, 1, 1], ("--reuse",): [1, 2, 1]}


@BOTH
def test_a_bad_line_is_reported_by_number_and_stops_nothing(handler, reuse):
    source = "import os\ndef handler(n): return os._exit(3) if n == 9 else 6 // n"
    given = [b"[" * 300 + b"]" * 300, b"1", b"{oops", b"0", b'"\xff"', b"9", b"", b"2"]
    done = handler(*lines(source, *reuse), input=b"\n".join(given))
    printed = [line and json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, len(printed), printed[1], printed[6], printed[7]) == (1, 8, 6, b"", 3)
    failures = {value["line"]: value["error"]["kind"] for value in printed if isinstance(value, dict)}
    assert failures == {1: "invalid_request", 3: "invalid_request", 4: "exception", 5: "invalid_request", 6: "exited"}
    assert b"error: line 3: the input is not valid JSON: key must be a string at column 2\n" in done.stderr
    assert done.stderr.endswith(b"error: 5 of 8 lines failed\n")


def test_an_indented_document_gets_a_hint(handler):
    assert "hint: each line must be a whole value" in handler(*lines(ECHO), input="[\n  1\n]\n").stderr


def test_a_line_past_the_limit_is_skipped_whole(handler):
    given = f'"{"x" * 2000}"\n"{"x" * 1_000_000}"\n3\n'
    first, second, third = values(handler(*lines(ECHO), input=given, env={"HANDLER_MAX_INPUT": "1KB"}))
    assert (first["error"]["type"], second["error"]["type"], third) == ("TooLarge", "TooLarge", 3)


def test_json_gives_an_outcome_for_each_line(handler):
    done = handler(*lines("def handler(n): print('log', n); return 1 / n", "--json"), input="1\n0\nx\n")
    seen = [(outcome["ok"], outcome["stdout"]) for outcome in values(done)]
    assert seen == [(True, "log 1\n"), (False, "log 0\n"), (False, "")]


def test_logs_come_in_the_lines_order(handler):
    source = "import time\ndef handler(n): time.sleep(n / 10); print(n, end='')"
    assert handler(*lines(source), input="3\n2\n1\n").stderr == "3\n2\n1\n"


@pytest.mark.parametrize(
    ("args", "code"),
    [(lines("def handler(:"), 1), (lines(" "), 2), (lines(ECHO, "--python", "/no/python"), 3)],
)
def test_a_fault_that_every_line_would_share_stops_the_run(handler, args, code):
    done = handler(*args, input="1\n" * 1000)
    assert (done.returncode, done.stdout, done.stderr.count("error: ")) == (code, "", 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(handler, encoding, end):
    path = handler.write("in.jsonl", f'\ufeff"é\u0a0d🙂"{end}"\u2028"{end}'.encode(encoding))
    done = handler(*lines(ECHO, "--input-file", path))
    assert [json.loads(line) for line in done.stdout.split("\n")[:-1]] == ["é\u0a0d🙂", "\u2028"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_stream_that_arrives_byte_by_byte(handler, encoding):
    process = handler.start(*lines(ECHO), stdin=subprocess.PIPE, text=False, bufsize=0)
    # In UTF-16, U+0A0D and U+010A hold the bytes of line ends.
    for byte in '\ufeff"\u0a0d\u010a🙂"\r\n\r\n1\r2\n[3]'.encode(encoding):
        process.stdin.write(bytes([byte]))
        wait_until(lambda: fcntl.ioctl(process.stdin, termios.FIONREAD, bytes(4)) == bytes(4))
    assert process.communicate()[0].decode() == '"\u0a0d\u010a🙂"\n\n1\n2\n[3]\n'


def test_utf16_without_its_mark_is_named(handler):
    done = handler(*lines(ECHO), input="1\n2\n".encode("utf-16-le"))
    assert (done.returncode, done.stdout) == (2, b"")
    assert b"byte-order mark" in done.stderr


def test_an_empty_pipe_is_an_error_and_an_empty_file_is_no_lines(handler):
    assert handler(*lines(ECHO), input="").returncode == 2
    done = handler(*lines(ECHO, "--input-file", handler.write("empty.jsonl", "")))
    assert (done.returncode, done.stdout) == (0, "")


@BOTH
def test_a_result_does_not_wait_for_more_input(handler, reuse):
    process = handler.start(*lines(ECHO, *reuse), stdin=subprocess.PIPE)
    for line in ["1\n", '"two"\n']:
        process.stdin.write(line)
        process.stdin.flush()
        assert process.stdout.readline() == line
    process.stdin.close()
    assert process.wait(30) == 0


def test_head_ends_an_endless_stream(handler):
    with subprocess.Popen(["yes", "1"], stdout=subprocess.PIPE) as producer:
        process = handler.start(*lines(ECHO, "--reuse"), stdin=producer.stdout)
        assert process.stdout.readline() == "1\n"
        process.stdout.close()
        assert (process.wait(60), process.stderr.read(), handler.leftovers()) == (141, "", [])


def test_memory_stays_constant_behind_a_slow_line(handler):
    source = """
import os, time
def handler(text):
    while text == "slow" and not os.path.exists("go"): time.sleep(0.01)
    open("seen", "a").write(".")
    return text
"""
    line, count = json.dumps("x" * 100_000) + "\n", 1500
    process = handler.start(*lines(source, "--reuse", "--workspace", "."), stdin=subprocess.PIPE)

    def feed():
        process.stdin.write('"slow"\n')
        process.stdin.writelines([line] * count)
        process.stdin.flush()

    threading.Thread(target=feed, daemon=True).start()
    seen = handler.write("seen", "")
    wait_until(lambda: seen.stat().st_size > 160)
    with pytest.raises(AssertionError):
        wait_until(lambda: seen.stat().st_size > 200, seconds=1)
    handler.write("go", "")
    assert process.stdout.readline() == '"slow"\n'
    assert all(process.stdout.readline() == line for _ in range(count))
    assert handler.peak_memory(process) < len(line) * count * 2 / 3


def test_each_lines_files_get_a_folder(handler):
    source = "def handler(n):\n if n: open('a.txt', 'w').write(str(n))"
    assert handler(*lines(source, "--out", "out"), input="5\n0\n7\n").returncode == 0
    assert sorted(os.listdir(handler.cwd / "out")) == ["1", "3"]
    assert (handler.cwd / "out/3/a.txt").read_text() == "7"
    assert handler(*lines(source), input="5\n0\n7\n").stderr.count("warning: ") == 1


def test_a_terminal_shows_progress(handler):
    source = "import time\ndef handler(n): time.sleep(0.3); return n"
    args = lines(source, "-j1", "--input-file", handler.write("in.jsonl", "1\n2\n3\n4\n"))
    process, shown = handler.on_terminal(*args, streams=["stderr"])
    assert "% " in shown and " lines, 0 failed" in shown
    assert process.stdout.read() == "1\n2\n3\n4\n"
