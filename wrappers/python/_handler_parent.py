"""The warm parent: imports what calls need, then forks a process for each request on descriptor 3.

It never sees a call's source, input or secrets. It knows nothing of confinement either: each child replays the
system calls of a plan that the host wrote. Arguments: that plan as JSON, `--packages=JSON` if there are any,
then the modules to import.
"""

from __future__ import annotations

import sys

sys.path.append(sys.path.pop(0))  # our folder goes last, behind the user's modules

import _socket
import gc
import json
import os
import select
import warnings

import _handler_main

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    Step = tuple[str, list[Any]]


def _import_ctypes() -> Any:
    """From Python 3.14 it brings `threading`, whose hook slows every fork. A call that needs that loads it anew."""
    hooks: Any = os
    register, unwanted = os.register_at_fork, {"sysconfig", "threading"} - set(sys.modules)
    hooks.register_at_fork = lambda **_: None
    try:
        return __import__("ctypes")
    finally:
        hooks.register_at_fork = register
        for name in unwanted:
            sys.modules.pop(name, None)


ctypes = _import_ctypes()
_REQUESTS = 3
_MOST_DESCRIPTORS = 24
_IMPORT_SECONDS = 60
_PIDFD_OPEN = ctypes.c_long(434)
_libc = ctypes.PyDLL(None, use_errno=True)
_syscall = _libc.syscall
_syscall.restype = ctypes.c_long

# The arguments that differ from one request to the next. Steps hold these objects, and a request sets their values.
_fds = [ctypes.c_long() for _ in range(_MOST_DESCRIPTORS)]
_variables: dict[str, Any] = {"name": ctypes.c_char_p(), "name_length": ctypes.c_long(), "last": ctypes.c_long()}


def _argument(given: Any) -> Any:
    if isinstance(given, int):
        return ctypes.c_long(given)
    if isinstance(given, str):
        return _variables[given]
    return _fds[given["fd"]] if "fd" in given else bytes.fromhex(given["hex"])


def _read_plan(text: str) -> dict[str, list[Step]]:
    def step(what: str, *given: Any) -> Step:
        # The kernel rejects some calls whose unused arguments are not zero.
        return what, [_argument(argument) for argument in (*given, 0, 0, 0, 0, 0, 0)[:7]]

    return {phase: [step(*given) for given in steps] for phase, steps in json.loads(text).items()}


def _replay(steps: list[Step]) -> None:
    last = _variables["last"]
    for what, arguments in steps:
        last.value = _syscall(*arguments)
        if last.value < 0:
            raise OSError(f"cannot {what}: {os.strerror(ctypes.get_errno())}")


def _report(descriptor: int, text: str) -> None:
    try:  # noqa: SIM105 (contextlib would be one more import in every call)
        os.write(descriptor, text.encode())
    except OSError:
        pass  # the watcher has gone


def _report_end(descriptor: int, status: int, usage: Any) -> None:
    _report(descriptor, f"ended {status} {int((usage.ru_utime + usage.ru_stime) * 1e9)} {usage.ru_maxrss * 1024}")


def _hold(leader: int, reports: int) -> NoReturn:
    """Reap the leader and its orphans. Exiting tells the watcher that none is left."""
    try:
        # Another call's watcher must see its socket close if the parent dies.
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor >= _REQUESTS and descriptor != reports:
                os.closerange(descriptor, descriptor + 1)
        while True:
            pid, status, usage = os.wait3(0)
            if pid == leader:
                _report_end(reports, status, usage)
    finally:
        os._exit(0)


def _become_leader(plan: dict[str, list[Step]], reports: int, work: bytes, home: bytes, tmp: bytes) -> NoReturn:
    holder = 0
    try:
        if plan["holder"]:
            _replay(plan["holder"])
            holder, leader = os.getpid(), os.fork()
            if leader:
                _hold(leader, reports)
        _replay(plan["leader"])
        os.chdir(work)
        for name, folder in ((b"HOME", home), (b"TMPDIR", tmp)):
            if name in _own_folders:
                os.environb[name] = folder
        os.write(reports, b"started %d %d" % (os.getpid(), holder))
        if os.read(reports, 8):
            _replay(plan["last"])
            _handler_main.serve(warm=True, idle=not select.select([_REQUESTS], [], [], 0)[0])
    except BaseException as error:
        _report(reports, f"failed {error}")
    finally:
        os._exit(70)


def _serve(plan: dict[str, list[Step]]) -> None:
    requests = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, _REQUESTS)
    poll = select.poll()
    poll.register(_REQUESTS, select.POLLIN)
    children: dict[int, tuple[int, int]] = {}
    gc.collect()
    gc.freeze()  # a collection in a child would write to, and so copy, every page that holds an object
    while True:
        for ready, _ in poll.poll():
            if ready != _REQUESTS:
                pid, reports = children.pop(ready)
                _report_end(reports, *os.wait4(pid, 0)[1:])
                poll.unregister(ready)
                os.close(ready)
                os.close(reports)
                continue
            message, extras, _, _ = requests.recvmsg(16384, _socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS))
            if not extras:
                return
            fds = memoryview(extras[0][2]).cast("i").tolist()
            name, *folders = message.split(b"\0")
            _variables["name"].value, _variables["name_length"].value = name, len(name)
            for index, descriptor in enumerate(fds):
                _fds[index].value = descriptor
            try:
                _replay(plan["parent"])
                pid = os.fork()
            except OSError as error:
                _report(fds[0], f"unforked {error.errno}" if error.errno else f"failed {error}")
            else:
                if pid == 0:
                    _become_leader(plan, fds[0], *folders)
                child = _syscall(_PIDFD_OPEN, ctypes.c_long(pid), ctypes.c_long(0))
                poll.register(child, select.POLLIN)
                children[child] = (pid, fds.pop(0))
            for descriptor in fds:
                os.close(descriptor)


def _try_import(module: str, variables: list[str]) -> NoReturn:
    """Exit with 0 only if the module loads, and keeps nothing of the environment that differs from call to call."""
    environment: Any = type(os.environ)
    read, late = environment.__getitem__, {*map(os.fsencode, variables), *_own_folders}
    try:
        environment.__getitem__ = lambda self, name: os._exit(1) if os.fsencode(name) in late else read(self, name)
        if variables:
            environment.__iter__ = lambda _: os._exit(1)
        __import__("_signal").alarm(_IMPORT_SECONDS)
        __import__(module)
        os._exit(0)
    finally:
        os._exit(1)


def _import_packages(task: dict[str, list[str]]) -> None:
    """Each is tried in a fork, and one that fails there is left to the calls. No call waits for this."""
    __import__("sysconfig").get_config_vars()  # it reads HOME once, for a folder that no call uses
    for module in task["import"]:
        trial = os.fork() or _try_import(module, task["variables"])
        if os.waitpid(trial, 0)[1] == 0:
            __import__(module)


def main() -> None:
    plan, *modules = sys.argv[1:]
    del sys.argv[1:]
    # Requests' descriptors must not land on the numbers that a leader moves them to.
    while os.dup(0) < 8:
        pass
    _handler_main.prepare()
    # Libraries that start threads on import, as OpenBLAS does, stop them before a fork.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="__main__", message=".*multi-threaded")
    for module in modules:
        if module.startswith("--packages="):
            _import_packages(json.loads(module.partition("=")[2]))
        else:
            __import__(module)
    sys.stdout.flush()
    _serve(_read_plan(plan))


# Unless the policy set them, these lead into the parent's own scratch space, and each child gets its own.
_own_folders = {name for name in (b"HOME", b"TMPDIR") if os.environb[name].startswith(os.getcwdb().rpartition(b"/")[0])}

if __name__ == "__main__":
    main()
