"""Describes a handler by its annotations, and builds its input as they say, for both runtimes."""

from __future__ import annotations

import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

from _handler_load import MODULE_NAME, LoadError, import_standard, use_handlers_builtins
from _handler_shapes import NO_DEFAULT, Member, Mismatch, Schema, Shape, Shapes, Unsupported

_EMPTY = inspect.Parameter.empty


class _Signature:
    """Each annotation is read only when it is needed, as the context's is often meant for type checkers alone."""

    def __init__(self, function: Any) -> None:
        options: dict[str, Any] = {}
        if sys.version_info >= (3, 14):
            options["annotation_format"] = import_standard("annotationlib").Format.FORWARDREF
        try:
            self._signature = inspect.signature(function, **options)
        except (TypeError, ValueError):
            self._signature = inspect.Signature()
        self.names = getattr(inspect.unwrap(function), "__globals__", None) or vars(sys.modules[MODULE_NAME])

    def _resolve(self, annotation: Any) -> Any:
        if annotation is _EMPTY:
            return Any
        holder = type("Holder", (), {"__annotations__": {"value": annotation}})
        try:
            return typing.get_type_hints(holder, self.names, {}, include_extras=True)["value"]
        except Exception:
            return annotation  # a shape names it as unsupported

    def input(self, style: str, shapes: Shapes) -> Shape | None:
        parameters = list(self._signature.parameters.values())
        if style != "named":
            first = next((each.annotation for each in parameters if each.kind <= each.VAR_POSITIONAL), _EMPTY)
            return None if first is _EMPTY else shapes.of(self._resolve(first))
        members, fields = {}, {}
        for each in parameters:
            is_context = each.name in ("context", "ctx") and each.default is _EMPTY
            if is_context or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                continue
            annotation, default = self._resolve(each.annotation), each.default
            if type(default) is getattr(sys.modules.get("pydantic.fields"), "FieldInfo", None):
                fields[each.name] = default  # as in `days: int = Field(3, gt=0)`
                members[each.name] = Member(typing.Annotated[annotation, default], default.is_required())
                continue
            members[each.name] = Member(annotation, default is _EMPTY, NO_DEFAULT if default is _EMPTY else default)

        def with_defaults(values: dict[str, Any]) -> dict[str, Any]:
            missing = fields.keys() - values.keys()
            return {**{name: fields[name].get_default(call_default_factory=True) for name in missing}, **values}

        return shapes.members(members, any(each.kind == each.VAR_KEYWORD for each in parameters), with_defaults)

    def takes_a_model(self) -> bool:
        parameters = [each for each in self._signature.parameters.values() if each.name not in ("context", "ctx")]
        kinds = [self._resolve(each.annotation) for each in parameters]
        kinds += [inner for kind in kinds for inner in typing.get_args(kind)]
        return any(hasattr(kind, mark) for kind in kinds for mark in ("__dataclass_fields__", "__pydantic_validator__"))

    def output(self, shapes: Shapes) -> Shape | None:
        annotation = self._signature.return_annotation
        return None if annotation is _EMPTY else shapes.of(self._resolve(annotation))


def describe(function: Any, style: str, warnings: list[str]) -> dict[str, Any]:
    signature = _Signature(function)
    inputs, outputs = Shapes(signature.names, warnings), Shapes(signature.names, warnings, is_output=True)
    takes, gives = signature.input(style, inputs), signature.output(outputs)
    text = function.__doc__ if inspect.isroutine(function) else None
    return {
        "description": inspect.cleandoc(text) if isinstance(text, str) and text.strip() else None,
        "input_schema": takes and inputs.whole(takes),
        "output_schema": gives and outputs.whole(gives),
    }


def hint_for_unbuilt_input(function: Any) -> str | None:
    """For a function that took a dict for an object, in a call that is not typed."""
    hint = "only a typed call builds the input as its annotated type, so set `typed = true` under [tool.handler]"
    return hint if _Signature(function).takes_a_model() else None


class TypedInput:
    def __init__(self, function: Any, style: str) -> None:
        signature = _Signature(function)
        shapes = Shapes(signature.names, None)
        try:
            self._shape = signature.input(style, shapes)
        except Unsupported as problem:
            hint = "annotate it with JSON's own types, dataclasses, TypedDicts or models of pydantic 2"
            raise LoadError(f"a typed input cannot be built as {problem}", hint) from None
        self._schema: Schema = shapes.whole(self._shape) if self._shape else {}

    def build(self, value: Any, call_host: Callable[[str, Any], Any], warnings: list[str]) -> Any:
        """The host ends the call if the input does not fit."""
        if self._shape is None:
            warnings.append("the input was not checked, as the handler's parameter has no annotation.")
            return value
        if self._schema:
            call_host("handler:check", self._schema)
        use_handlers_builtins()
        try:
            return self._shape.build(value, ())
        except Mismatch as mismatch:
            call_host("handler:refuse", {"path": mismatch.path, "message": mismatch.message})
            raise
