"""Where WASI's C library differs from Linux's, the embedded Python must still answer as a process does."""
# ruff: noqa: E501 (one program to a line)

import json

import pytest

# Each line is a program that sets `answer`, run in both runtimes.
PROGRAMS = {
    "files": r"""
        Path("a").write_text("12"); f = open("a", "a+"); answer = [f.tell(), f.seek(0), f.read(1), f.mode, f.name]
        f = open("a", "a+"); f.seek(0); f.write("3"); f.flush(); answer = [f.tell(), f.seek(0), f.read()]
        f = Path("a").open("ab+", 0); f.seek(0); f.truncate(); f.write(b"4"); f.close(); answer = Path("a").read_text()
        answer = [open("raw", "wb", 0).write(bytes(300_000)), os.write(os.open("raw", os.O_WRONLY), bytes(400_000)), os.path.getsize("raw")]
        os.makedirs(os.getcwd(), exist_ok=True); os.makedirs(os.environ["HOME"] + "/a/b", exist_ok=True); answer = os.listdir(os.environ["HOME"])
        os.makedirs("d/e"); shutil.copy2("a", "d"); shutil.copytree("d", "copy"); shutil.rmtree("d"); answer = sorted(os.listdir("copy"))
        shutil.make_archive("t", "tar", "copy"); answer = {each.name: each.mode & 0o700 for each in tarfile.open("t.tar")}
        os.utime("a", ns=(0, 1_500_000_000)); found = os.stat("a"); answer = [found.st_mtime, found.st_mtime_ns, found.st_size]
        answer = type("Holder", (), {"open": open})().open("a").read()
    """,
    "time": r"""
        answer = [f"{datetime(2024, 3, 5, 7, 8):{each}}" for each in "%l:%M%P %k %^b %#p %_d %-e %0e %3d %10A %Od %-m/%-d %%l %Q é%Bé %c %f".split()]
        answer = time.strftime("%Y") == time.strftime("%Y", time.localtime())
        before = time.process_time(), time.thread_time(); time.sleep(2); answer = time.process_time() - before[0] < 1.9
        before = time.monotonic(); answer = [threading.Event().wait(0.1), time.monotonic() - before >= 0.1]
    """,
}
SOURCE = """
import os, shutil, tarfile, threading, time
from datetime import datetime
from pathlib import Path

def handler(programs):
    answers = {}
    for program in programs:
        names = dict(globals())
        exec(program, names)
        answers[program] = names["answer"]
    return answers
"""


@pytest.mark.parametrize("topic", PROGRAMS)
def test_it_answers_as_a_process_does(handler, topic):
    programs = [line.strip() for line in PROGRAMS[topic].strip().splitlines()]
    flags = ("--env", "TZ=UTC", "--input", json.dumps(programs))
    process, wasi = (handler.python(SOURCE, "--runtime", each, *flags) for each in ("process", "wasi"))
    assert process["ok"] and wasi["ok"], (process["error"], wasi["error"])
    assert list(process["output"]) == programs
    assert wasi["output"] == process["output"]
