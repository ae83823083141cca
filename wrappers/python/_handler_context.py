"""A handler's second argument, for both runtimes."""

from __future__ import annotations

from time import monotonic

from _handler_load import ORIGINAL_BUILTINS, use_handlers_builtins
from _handler_values import InvalidOutput, dump, parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

__builtins__ = ORIGINAL_BUILTINS


class HostFunctionError(RuntimeError):
    """A host function failed, or is not granted to this call."""

    __module__ = "builtins"  # tracebacks then print the bare name


class RetryableError(Exception):
    """The same call may succeed if it is made again."""

    def __init__(self, *args: object, data: object = None) -> None:
        super().__init__(*args)
        self.data = data


class _Record:
    """An object of Lambda's context, whose fields are `None` unless they were given."""

    def __init__(self, given: dict[str, Any], *names: str) -> None:
        vars(self).update({name: given.get(name) for name in names})

    def __repr__(self) -> str:
        return repr(vars(self))


def _client_context(text: str) -> _Record:
    given = parse(text.encode())
    if isinstance(given.get("client"), dict):
        names = ("installation_id", "app_title", "app_version_name", "app_version_code", "app_package_name")
        given["client"] = _Record(given["client"], *names)
    return _Record(given, "custom", "env", "client")


class Context:
    HostFunctionError = HostFunctionError
    RetryableError = RetryableError
    function_version = "$LATEST"
    tenant_id = None

    def __init__(self, settings: dict[str, Any], deadline: float, call_host: Callable[[bytes], bytes]) -> None:
        name = settings.get("name") or "handler"
        self.id = self.aws_request_id = self.log_stream_name = settings.get("id")
        self.labels = settings.get("labels") or {}
        self.traceparent = settings.get("traceparent")
        self.tracestate = settings.get("tracestate")
        self.function_name = name
        self.invoked_function_arn = f"arn:aws:lambda:local:000000000000:function:{name}"
        self.log_group_name = f"/aws/lambda/{name}"
        self.memory_limit_in_mb = str((settings.get("memory_bytes") or 0) >> 20)
        self.identity = _Record({}, "cognito_identity_id", "cognito_identity_pool_id")
        self.client_context = _client_context(settings["client_context"]) if settings.get("client_context") else None
        self._deadline = deadline
        self._nan_null = bool(settings.get("nan_null"))
        self._call_host = call_host

    def __repr__(self) -> str:
        return f"Context(id={self.id!r})"

    def remaining_ms(self) -> int:
        return max(0, int((self._deadline - monotonic()) * 1000))

    get_remaining_time_in_millis = remaining_ms

    def call(self, name: str, value: object = None) -> Any:
        """Call a host function and wait for its answer."""
        try:
            if not isinstance(name, str):
                raise TypeError(f"a host function's name is a str, not {type(name).__name__}")
            try:
                request = b'{"name":%b,"input":%b}' % (dump(name), dump(value, self._nan_null))
            except InvalidOutput as error:
                raise TypeError(error.explain(f"the value for {name!r}")) from None
            reply = parse(self._call_host(request))
        finally:
            use_handlers_builtins()
        if reply.get("error") is not None:
            raise HostFunctionError(reply["error"])
        return reply.get("output")
