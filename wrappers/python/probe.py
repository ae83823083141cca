"""Describes this interpreter to the host, and compiles the wrapper's modules, which come as JSON on stdin.

It prints a mark, a line of JSON, and then each compiled module.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import json
import marshal
import os
import site
import sys

# What lies beside an installation's code and is no user's data.
PREFIX_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg", "ssl", "share/zoneinfo")
# Importing these loads the shared libraries that the standard library depends on.
LINKED_MODULES = ("_bz2", "_ctypes", "_decimal", "_lzma", "_sqlite3", "_ssl", "pyexpat", "zlib")


def library_folders() -> set[str]:
    for name in LINKED_MODULES:
        with contextlib.suppress(ImportError):
            __import__(name)
    with open("/proc/self/maps", encoding="utf-8", errors="replace") as maps:
        paths = [line.split(maxsplit=5)[-1].strip() for line in maps]
    return {os.path.dirname(path) for path in paths if path.startswith("/") and ".so" in os.path.basename(path)}


def certificates() -> set[str]:
    """Where OpenSSL looks for them, which may be outside both the installation and the system's folders."""
    return set(sys.modules["_ssl"].get_default_verify_paths()[1::2]) if "_ssl" in sys.modules else set()


def compile_module(name: str, source: str) -> bytes:
    code = compile(source, name, "exec", dont_inherit=True, optimize=2)
    return importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code)


def main() -> None:
    modules = {name + "c": compile_module(name, source) for name, source in json.load(sys.stdin).items()}
    libraries = library_folders()
    prefixes = {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}
    readable = {os.path.join(prefix, part) for prefix in prefixes for part in PREFIX_PARTS} | libraries | certificates()
    search_path = [path for path in sys.path if os.path.isabs(path)]
    customizer = getattr(sys.modules.get("sitecustomize"), "__file__", None)
    user_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    facts = {
        "program": sys.executable,
        "version": "Python " + sys.version.split()[0],
        "libraries": sorted(libraries),
        "abi": importlib.machinery.EXTENSION_SUFFIXES[0],
        "readable": sorted(filter(os.path.exists, readable | {*search_path, customizer or sys.executable})),
        # A new .pth file changes its folder, and with it what the interpreter reads.
        "depends_on": [*search_path, *user_site, os.path.join(sys.prefix, "pyvenv.cfg")],
        # A call has a HOME of its own.
        "env": {"PYTHONUSERBASE": site.getuserbase()} if set(user_site) & set(search_path) else {},
        "forks": "_ctypes" in sys.modules,
        "files": [[name, len(code)] for name, code in modules.items()],
    }
    sys.stdout.flush()
    sys.stdout.buffer.write(b"\nhandler-probe " + json.dumps(facts).encode() + b"\n" + b"".join(modules.values()))


if __name__ == "__main__":
    main()
