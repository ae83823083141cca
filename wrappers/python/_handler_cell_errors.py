"""The line and the traceback of a cell's error. Imported on the first failure."""

from __future__ import annotations

import linecache
import re

from _handler_cell_imports import with_standard_library
from _handler_cell_run import remember_sources, sources
from _handler_errors import _line, _traceback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The marks under a rewritten line would point at columns of its Python form.
_FALSE_MARKS = re.compile(r"""(?m)^([ |]*File "<cell-.*, in .*\n[ |]*(?:[\w, ]+= *)?[!%].*\n)[ |]*[~^]+\n""")


def trace(error: BaseException, filename: str, fields: dict[str, Any]) -> None:
    """Fill in `fields`, as far as an odd exception allows."""
    remember_sources(linecache)  # a cell may have cleared the cache
    if isinstance(error, SyntaxError) and error.filename in sources and error.lineno and not error.text:
        error.text = linecache.getline(error.filename, error.lineno)
    fields["line"] = _line(error, filename)
    fields["traceback"] = _FALSE_MARKS.sub(r"\1", with_standard_library(lambda: _traceback(error)))
