"""Files that go into a call and come out of it."""

import hashlib
import os
from pathlib import Path

import pytest

MAKE = """
import os
def handler(input):
    os.mkdir("sub")
    open("sub/data.bin", "wb").write(bytes(range(256)))
    open("report.txt", "w").write("héllo")
"""


def test_a_file_is_handed_in_as_a_copy(handler_as_each_user):
    handler = handler_as_each_user
    original = handler.write("deep/my data.csv", "a,b")
    source = "def handler(i): open('my data.csv', 'a').write(',c'); return open('my data.csv').read()"
    assert handler.python(source, "--file", original)["output"] == "a,b,c"
    assert original.read_text() == "a,b"


def test_out_receives_what_the_call_made_and_not_what_it_was_given(handler_as_each_user):
    handler = handler_as_each_user
    outcome = handler.python(MAKE, "--file", handler.write("given.txt", "x"), "--out", "new/out")
    out = handler.cwd / "new/out"
    assert sorted(os.listdir(out)) == ["report.txt", "sub"]
    assert (out / "sub/data.bin").read_bytes() == bytes(range(256))
    digest = hashlib.sha256("héllo".encode()).hexdigest()
    assert outcome["files"][0] == {
        "path": "report.txt",
        "size": 6,
        "sha256": digest,
        "mime": "text/plain",
        "text": True,
    }
    assert (outcome["files"][1]["path"], outcome["files"][1]["text"]) == ("sub/data.bin", False)
    assert handler.leftovers() == []


def test_dropped_files_get_a_warning(handler):
    warned = handler("run", "--lang", "py", "-e", MAKE).stderr
    assert warned.startswith("warning: ") and "report.txt, sub/data.bin" in warned and "--out" in warned
    assert handler("run", "--lang", "py", "-e", MAKE, "--out", "out").stderr == ""


def test_links_and_fifos_do_not_come_out(handler):
    secret = handler.write("secret.txt", "secret")
    source = f"import os\ndef handler(i): os.symlink('{secret}', 'link'); os.mkfifo('fifo'); open('real', 'w')"
    assert handler.python(source, "--out", "out")["ok"]
    assert os.listdir(handler.cwd / "out") == ["real"]


def test_files_come_out_of_a_failed_call(handler):
    outcome = handler.python(MAKE + "    raise ValueError", "--out", "out")
    assert outcome["error"]["kind"] == "exception"
    assert (handler.cwd / "out/report.txt").read_text() == "héllo"


def test_a_workspace_is_the_working_directory(handler_as_each_user):
    handler = handler_as_each_user
    folder = handler.mkdir("project")
    outcome = handler.python(MAKE + "    return os.getcwd()", "--workspace", "project")
    assert (outcome["output"], (folder / "report.txt").read_text()) == (str(folder), "héllo")


def test_write_creates_its_folder(handler):
    path = handler.cwd / "made/here/a.txt"
    assert handler.python(f"def handler(i): open('{path}', 'w').write('x')", "--write", "made/here")["ok"]
    assert path.read_text() == "x"


def test_keep_says_where_the_folder_is(handler):
    done = handler("run", "--lang", "py", "-e", MAKE, "--keep")
    kept = Path(done.stderr.removeprefix("note: the scratch folder is kept at ").strip())
    assert handler("run", "--lang", "py", "-e", "def handler(i): pass").returncode == 0
    assert (kept / "report.txt").read_text() == "héllo"


@pytest.mark.parametrize(
    ("flags", "mentions"),
    [
        (["--file", "gone.csv"], "gone.csv"),
        (["--file", "b"], "not a regular file"),
        (["--file", "a.txt", "--file", "b/a.txt"], "two files"),
        (["--out", "a.txt"], "cannot write to a.txt"),
        (["--read", "gone"], "gone"),
    ],
)
def test_a_bad_path_is_refused_before_the_call(handler, flags, mentions):
    handler.write("a.txt", "")
    handler.write("b/a.txt", "")
    outcome = handler.python("print('ran')", *flags)
    assert (outcome["error"]["kind"], outcome["stdout"]) == ("invalid_request", "")
    assert mentions in outcome["error"]["message"]
