"""The Python wrapper in WebAssembly. `boot` runs once, before the snapshot, and `serve` once in each copy of it."""

from __future__ import annotations

import gc
import io
import os
import sys
import time
from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn

from _handler_call import Handler, exit_code, flush_files
from _handler_library import Library
from _handler_load import MODULE_NAME, note_listing
from _handler_script import run_script
from _handler_values import dump, parse

# Importing a module during a call means compiling it, which takes longer than the rest of the call.
_PRELOADED = """
_handler_arguments _handler_convert _handler_errors _handler_folder _handler_shapes _handler_typed
_strptime argparse array ast asyncio base64 bisect calendar cmath collections
concurrent.futures configparser contextlib contextvars copy csv dataclasses datetime decimal difflib email.message
email.parser email.policy email.utils encodings.ascii encodings.cp1252 encodings.idna encodings.latin_1
encodings.unicode_escape encodings.utf_16 encodings.utf_8_sig enum fnmatch fractions functools glob graphlib gzip
hashlib heapq hmac html html.parser http importlib.metadata importlib.resources inspect ipaddress itertools json
linecache locale logging math mimetypes numbers operator pathlib pickle pkgutil platform pprint queue random re secrets
shlex shutil sqlite3 statistics string struct tarfile tempfile textwrap tokenize tomllib traceback typing unicodedata
urllib.parse urllib.request uuid warnings weakref xml.etree.ElementTree zipfile zoneinfo
"""
_ZONE_FOLDER = "/usr/share/zoneinfo"
_REHEARSAL = b"def handler(input, context):\n    return {'a': [x * 2 for x in input['a']], 'b': f'{input[\"b\"]}!'}\n"

# The component's glue provides these.
_exchange: Callable[[str, bytes], bytes] = vars(sys).pop("_exchange")
_set_cwd: Callable[[bytes], None] = vars(sys).pop("_set_cwd")
_make_immortal: Callable[[object], bool] = vars(sys).pop("_immortalize")
_library = Library(os.path.dirname(__file__))
_always_loaded = frozenset(sys.modules)


class _Log(io.RawIOBase):
    """Hands every write to the host whole, so that a call that is stopped has lost none."""

    def __init__(self, tag: str, descriptor: int) -> None:
        self.name, self.mode = f"<{tag}>", "wb"
        self._tag = tag
        self._descriptor = descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        whole = data if type(data) is bytes else bytes(memoryview(data))
        _exchange(self._tag, whole)
        return len(whole)


def _exit(status: int) -> NoReturn:
    """WASI's own exit can only tell success from failure."""
    _exchange("exit", b"%d" % (status & 0xFF))
    raise AssertionError("the host ends the call")


def _call_host(request: bytes) -> bytes:
    return _exchange("call", request)


def _stop_counting_references() -> None:
    """Merely using an object writes to its count, and every page that a call writes to must be restored after it."""
    pending = gc.get_objects()
    while pending:
        each = pending.pop()
        if _make_immortal(each):
            pending += gc.get_referents(each)
            if type(each) is dict:
                pending += each
            elif type(each) is CodeType:
                pending += (each.co_consts, each.co_names, each.co_name, each.co_qualname, each.co_filename)


def boot() -> None:
    _library.install()
    for tag, descriptor in (("stdout", 1), ("stderr", 2)):
        raw: Any = _Log(tag, descriptor)
        log = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
        vars(sys).update({tag: log, f"__{tag}__": log})
    vars(os)["_exit"] = _exit
    for name in _PRELOADED.split():
        __import__(name)
    __import__("_handler_loop").install()
    sys.modules["zoneinfo"].reset_tzpath([_ZONE_FOLDER])
    os.environ.clear()
    for _ in range(16):  # enough for the interpreter to specialise our bytecode, which writes to it
        Handler(_REHEARSAL, _call_host).call(b'{"a": [1, 2.5], "b": "text"}', {"filename": "<rehearsal>"})
    del sys.modules[MODULE_NAME]
    sys.modules["linecache"].clearcache()
    vars(sys)["_serve"] = serve
    gc.collect()
    _stop_counting_references()
    gc.collect()  # this empties the lists of free objects, which lie all over the heap
    gc.freeze()  # a collection would write to every object, and so copy every page of the snapshot


def serve() -> NoReturn:
    sys.modules["random"].seed()
    vars(sys.modules["tempfile"]).update(tempdir=None, _name_sequence=None)
    vars(sys.modules["logging"])["_startTime"] = time.time_ns()
    _set_cwd(_exchange("cwd", b"") or b"/")
    source, settings = _exchange("source", b""), parse(_exchange("run", b""))
    folders = (settings["module_dir"], *settings["env"].get("PYTHONPATH", "").split(os.pathsep))
    if any(folders):
        note_listing(settings)
        _library.give_way_to(filter(None, folders), _always_loaded)
    if settings["script"]:
        status, failure = run_script(source, settings)
        if failure is not None:
            _exchange("error", failure)
        _exit(status)
    try:
        handler = Handler(source, _call_host)
        ending = handler.call(_exchange("input", b""), settings)
        if handler.warnings:
            _exchange("warnings", dump(handler.warnings))
        _exchange(*ending)
    except SystemExit as request:
        status = exit_code(request)
        flush_files(None)
        _exit(status)
    raise AssertionError("the host ends the call")
