"""Files, links to them, and watches."""

import io
from datetime import UTC, datetime

import e2b
import httpx
import pytest
from conftest import IS_NEWEST, until
from e2b import FileType

EVERY_BYTE = bytes(range(256)) * 4096


def test_write_and_read(box):
    written = box.files.write("new/é.txt", "één\r\n")
    assert (written.name, written.path) == ("é.txt", "/home/user/new/é.txt")
    assert box.files.read("~/new/é.txt", user="user") == "één\r\n"
    for data, options in [(EVERY_BYTE, {}), (io.BytesIO(EVERY_BYTE), {}), (EVERY_BYTE, {"gzip": True})]:
        box.files.write("/tmp/bytes", data, **options)
        assert box.files.read("/tmp/bytes", format="bytes") == EVERY_BYTE
        assert b"".join(box.files.read("/tmp/bytes", format="stream")) == EVERY_BYTE
        box.files.write("/tmp/bytes", "")
        assert box.files.read("/tmp/bytes") == ""


def test_several_files(box):
    names = ["/workspace/many/a", '/workspace/many/b; "c" é', "/workspace/many/d\\e"]
    written = box.files.write_files([{"path": name, "data": name} for name in names])
    assert [each.path for each in written] == [box.files.read(name) for name in names] == names


def test_folders(box):
    assert (box.files.make_dir("tree/deep"), box.files.make_dir("tree/deep")) == (True, False)
    box.commands.run("cd tree; printf abc >deep/file; chmod 640 deep/file; ln -s deep/file link")
    assert [entry.name for entry in box.files.list("tree")] == ["deep", "link"]
    deep, file, link = box.files.list("tree", depth=2)
    assert (deep.type, file.type, file.path) == (FileType.DIR, FileType.FILE, "/home/user/tree/deep/file")
    assert (file.size, file.mode, file.permissions, file.owner) == (3, 0o640, "-rw-r-----", "user")
    assert abs(file.modified_time.replace(tzinfo=UTC) - datetime.now(UTC)).total_seconds() < 100
    assert (link.symlink_target, link.type.value) == ("deep/file", "symlink" if IS_NEWEST else "file")
    assert box.files.rename("tree/deep/file", "tree/moved").name == box.files.get_info("tree/moved").name == "moved"
    assert [box.files.exists(f"tree/{name}") for name in ("moved", "deep/file", "moved/under")] == [True, False, False]
    with pytest.raises(e2b.InvalidArgumentException, match="not a folder"):
        box.files.make_dir("tree/moved")
    box.files.remove("tree")
    box.files.remove("tree")
    assert not box.files.exists("tree")


def test_failures(box):
    for call in (box.files.read, box.files.get_info, box.files.list, box.files.watch_dir):
        with pytest.raises(e2b.NotFoundException, match="absent"):
            call("absent")
    with pytest.raises(e2b.InvalidArgumentException):
        box.files.read("/tmp")
    box.commands.run("mkdir -m 500 closed")
    with pytest.raises(e2b.SandboxException, match="cannot write /home/user/closed/new"):
        box.files.write("closed/new", "x")
    for options in ({}, {"gzip": True}):
        with pytest.raises(e2b.SandboxException, match="past the limit"):
            box.files.write("large", EVERY_BYTE * 5, **options)
    assert not box.files.exists("large")


def test_signed_links(box):
    up, down = box.upload_url("a b+c", use_signature_expiration=100), box.download_url("a b+c")
    assert httpx.post(up, files={"file": ("other", b"sent")}).status_code == 200
    assert (httpx.get(down).content, box.files.exists("other")) == (b"sent", False)
    for wrong in (up, down.replace("a%20b", "b"), box.download_url("a b+c", use_signature_expiration=-5)):
        assert httpx.get(wrong).status_code == 401
    assert httpx.post(down, content=b"changed").status_code == 401


def test_watch(box):
    box.files.make_dir("watched/inner")
    flat, deep = box.files.watch_dir("watched"), box.files.watch_dir("watched", recursive=True)
    box.commands.run("cd watched; echo >inner/a; echo >b; chmod 600 b; mv b c; rm c")

    def changes(watch):
        seen = []
        until(lambda: seen.extend(f"{e.type.value} {e.name}" for e in watch.get_new_events()) or "remove c" in seen)
        watch.stop()
        return list(dict.fromkeys(seen))

    expected = ["create b", "write b", "chmod b", "rename b", "create c", "remove c"]
    assert (changes(flat), changes(deep)) == (expected, ["create inner/a", "write inner/a", *expected])
