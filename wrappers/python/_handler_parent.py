"""The warm parent: loads what calls need, then hands itself to the forker, the host's library on descriptor 4.

It never sees a call's source, input or secrets. Its argument is the task as JSON: see docs/wrapper-protocol.md.
"""

from __future__ import annotations

import sys

sys.path.append(sys.path.pop(0))  # our folder goes last, behind the user's modules

import gc
import os

import _handler_main
from _handler_values import dump, parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

_LIBRARY = "/proc/self/fd/4"
_MAX_REPORT_BYTES = 128 * 1024
# Ours, and with no imports of their own. A call would otherwise read them from disk.
_LAZY_PARTS = ("_handler_arguments", "_handler_convert", "_handler_folder", "_handler_origins", "_handler_script")


class _Forker:
    """The library's functions. `ctypes` itself would bring several more modules into every fork."""

    def __init__(self) -> None:
        native: Any = __import__("_ctypes")
        library, interpreter = native.dlopen(_LIBRARY), native.dlopen(None)

        def simple(code: str) -> Any:
            return type(native._SimpleCData)("Simple", (native._SimpleCData,), {"_type_": code})

        def function(owner: int, name: str, result: Any, *arguments: Any) -> Any:
            # The flag keeps the interpreter's lock, which the fork's hooks need.
            flags = native.FUNCFLAG_CDECL | native.FUNCFLAG_PYTHONAPI
            fields = {"_flags_": flags, "_restype_": result, "_argtypes_": arguments}
            return type(native.CFuncPtr)("Function", (native.CFuncPtr,), fields)(native.dlsym(owner, name))

        integer, size, text, pointer = map(simple, "iLzP")
        self.hooks = [function(interpreter, name, None) for name in ("PyOS_BeforeFork", "PyOS_AfterFork_Child")]
        self._serve = function(library, "handler_serve", integer, text, size, pointer, pointer)
        self.folder: Callable[[int], bytes] = function(library, "handler_folder", text, size)
        self.narrow: Callable[[], int] = function(library, "handler_narrow", integer)

    def serve(self, report: bytes) -> None:
        """Returns only in a new leader."""
        self._serve(report, len(report), *self.hooks)


def _add_packages(folder: str | None) -> None:
    """The host leaves them off `PYTHONPATH`, where they could stand in for a module that is loaded before this."""
    if folder:
        given = os.environ.get("PYTHONPATH")
        own = {os.path.abspath(entry) for entry in given.split(os.pathsep)} if given else set()
        sys.path.insert(sum(entry in own for entry in sys.path), folder)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (given, folder)))


def _load(task: dict[str, Any]) -> tuple[bytes, list[Callable[[], None]], list[Callable[[], None]]]:
    """Give the report, and what to run after each fork and before each call."""
    report: dict[str, Any] = {"held": [], "ahead": [], "reads": [], "reads_all": False}
    if not task["preload"] and not task["wanted"]:
        _add_packages(task["packages"])
        return dump(report), [], []
    from _handler_fresh import after_fork, before_call
    from _handler_hold import hold
    from _handler_reads import Reads
    from _handler_shadow import protect

    for name in ("_handler_ahead", "_handler_pools"):
        __import__(name)
    _add_packages(task["packages"])
    if task["preload"]:
        _handler_main.support_early_pools()
    before, reads = set(sys.modules), Reads()
    with reads:
        for name in task["preload"]:
            __import__(name)
        ahead = hold(task["wanted"], task["packages"], reads)
    held = [name for name in sys.modules if name not in before and not name.startswith("_handler_")]
    report.update(reads.report(), held=held, ahead=ahead)
    while len(dump(report)) > _MAX_REPORT_BYTES and (held or ahead):
        longer = max(held, ahead, key=len)
        del longer[len(longer) * 3 // 4 :]
    protect(sys.modules.keys() - before)
    return dump(report), after_fork(bool(task["preload"])), before_call()


def main() -> NoReturn:
    task = parse(os.fsencode(sys.argv.pop()))
    # Unless the policy set them, these lead into the parent's own scratch space, and each leader gets its own.
    scratch = os.path.dirname(os.getcwdb())
    folders = {index: name for index, name in ((1, b"HOME"), (2, b"TMPDIR")) if os.environb[name].startswith(scratch)}
    forker = _Forker()
    for name in _LAZY_PARTS:
        __import__(name)
    _handler_main.configure_logs()
    report, after_fork, before_call = _load(task)
    wrapper = _handler_main.Wrapper(forker.narrow, before_call)

    def start_leader(folder: Callable[[int], bytes]) -> None:
        for index, variable in folders.items():
            os.environb[variable] = folder(index)
        for renew in after_fork:
            renew()

    # What a leader does first is cheaper once it has been done here. A preload's threads would not survive the hooks.
    for _ in range(0 if task["preload"] else _handler_main.REHEARSALS):
        for hook in forker.hooks:
            hook()
        start_leader(lambda index: os.environb[folders[index]])
    wrapper.warm_up()
    del task
    gc.collect()
    gc.freeze()  # a collection in a leader would write to, and so copy, every page that holds an object
    forker.serve(report)
    start_leader(forker.folder)
    wrapper.serve()


if __name__ == "__main__":
    main()
