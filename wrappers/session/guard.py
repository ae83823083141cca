"""Keeps a sandbox's packages from any Python but that of its cells, as they would hide a virtual environment's own.

It is saved as `sitecustomize`, beside a file with the paths of that Python and of the packages, and gives way to any
other of that name. It runs on any Python 3, since a command may start any.
"""

import os
import sys

_folder = os.path.dirname(__file__)
with open(os.path.join(_folder, "paths"), "rb") as _file:
    _python, _packages = map(os.fsdecode, _file.read().split(b"\0"))
# A virtual environment's Python is the same file, in another folder.
_ours, _this = ([os.path.realpath(os.path.dirname(it)), os.path.realpath(it)] for it in (_python, sys.executable or ""))
_unwanted = [_folder] if _this == _ours else [_folder, _packages]
sys.path[:] = [entry for entry in sys.path if not any((entry + "/").startswith(each + "/") for each in _unwanted)]

_module = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    sys.modules[__name__] = _module
    if error.name != __name__:
        raise
