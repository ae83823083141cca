"""Runs handlers in a sandbox, on a private host or on a server."""

from ._asyncio import AsyncHost, AsyncSession
from ._blocking import Host, Session
from ._cells import CellOptions, CellReply, Display
from ._outcome import Failure, File, HandlerError, Log, Outcome, Usage
from ._request import Grants, Handler, Named, Options
from ._routes import SessionReply
from ._runs import Filters, RunRecord, Submitted

__version__ = "0.1.0"
__all__ = [
    "AsyncHost",
    "AsyncSession",
    "CellOptions",
    "CellReply",
    "Display",
    "Failure",
    "File",
    "Filters",
    "Grants",
    "Handler",
    "HandlerError",
    "Host",
    "Log",
    "Named",
    "Options",
    "Outcome",
    "RunRecord",
    "Session",
    "SessionReply",
    "Submitted",
    "Usage",
]
