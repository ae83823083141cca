"""Turns an annotation into a JSON Schema, and into a function that builds its type from JSON that fits."""

from __future__ import annotations

import collections
import collections.abc as abstract
import enum
import re
import sys
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from _handler_load import import_standard
from _handler_values import InvalidOutput, dump

Path = tuple[Any, ...]
Schema = dict[str, Any]

_JSON_TYPES = {str: "string", bool: "boolean", type(None): "null", int: "integer", float: "number"}
_SEQUENCES: dict[Any, type] = {
    **dict.fromkeys((list, abstract.Sequence, abstract.MutableSequence, abstract.Collection, abstract.Iterable), list),
    **dict.fromkeys((set, abstract.Set, abstract.MutableSet), set),
    frozenset: frozenset,
    collections.deque: collections.deque,
}
_MAPPINGS: dict[Any, type] = {
    **dict.fromkeys((dict, abstract.Mapping, abstract.MutableMapping), dict),
    collections.OrderedDict: collections.OrderedDict,
}
# These say something of a field, and nothing of its value.
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")
NO_DEFAULT = object()


class Mismatch(Exception):
    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path, self.message = path, message


class Unsupported(Exception):
    """JSON has no form for an annotation."""


class Shape(NamedTuple):
    """`build` takes a value and the path to it. It raises `Mismatch`, by which a union finds its member."""

    schema: Schema
    build: Callable[[Any, Path], Any]


class Member(NamedTuple):
    annotation: Any
    is_required: bool
    default: Any = NO_DEFAULT
    description: Any = None

    def accepted(self) -> Any:
        """`limit: int = None` also takes `None`."""
        is_implied = self.default is None and self.annotation is not Any
        return typing.Optional[self.annotation] if is_implied else self.annotation


_ANYTHING = Shape({}, lambda value, _: value)


def _expect(value: Any, kinds: tuple[type, ...], path: Path) -> Any:
    if type(value) not in kinds:
        raise Mismatch(path, f"expected {' or '.join(_JSON_TYPES.get(kind, kind.__name__) for kind in kinds)}")
    return value


def _converted(schema: Schema, kinds: tuple[type, ...], convert: Callable[[Any], Any]) -> Shape:
    def build(value: Any, path: Path) -> Any:
        try:
            return convert(_expect(value, kinds, path))
        except (ValueError, ArithmeticError) as error:
            reason = str(error) if isinstance(error, (ValueError, OverflowError)) else "it is not a number"
            raise Mismatch(path, reason) from None

    return Shape(schema, build)


def _whole(number: float) -> int:
    if int(number) != number:
        raise ValueError("expected integer")
    return int(number)


def _plain_moment(text: str) -> str:
    """Before 3.11, Python reads no `Z`, no offset without a colon, and only fractions of three or six digits."""
    text = re.sub(r"[Zz]$", "+00:00", text)
    text = re.sub(r"(?<=:\d\d)\.\d+", lambda fraction: fraction[0].ljust(7, "0")[:7], text)
    return re.sub(r"(:\d\d(?:\.\d{6})?[+-]\d\d)(\d\d)$", r"\1:\2", text)


def _is(annotation: Any, module: str, name: str) -> bool:
    """`issubclass` without an import: no annotation comes from a module that was never loaded."""
    base = getattr(sys.modules.get(module), name, ())
    return isinstance(annotation, type) and issubclass(annotation, base)


def _choice(options: list[tuple[Any, Any]]) -> Shape:
    """Each option is a JSON value and what it stands for."""
    kinds = {_JSON_TYPES.get(type(plain)) for plain, _ in options}
    if None in kinds:
        raise Unsupported("a choice among values that are not JSON")

    def build(value: Any, path: Path) -> Any:
        for plain, meant in options:
            if plain == value and isinstance(plain, bool) == isinstance(value, bool):
                return meant
        raise Mismatch(path, "it is none of the allowed values")

    return Shape({**({"type": kinds.pop()} if len(kinds) == 1 else {}), "enum": [each[0] for each in options]}, build)


class Shapes:
    """Makes the shapes of one schema.

    With `warnings`, the schema is for readers, and a type with no JSON form is noted there. Without, it is for the
    host's validator: it leaves out what the type itself checks, and such a type raises `Unsupported`.
    """

    def __init__(self, names: dict[str, Any], warnings: list[str] | None, is_output: bool = False) -> None:
        self._names, self._warnings, self._is_output = names, warnings, is_output
        self._definitions: Schema = {}
        self._finished: dict[Any, Shape] = {}
        self._open: dict[Any, str] = {}
        self._recursive: set[Any] = set()

    def whole(self, shape: Shape) -> Schema:
        """The schema with all that it refers to, and with no mere reference at its top."""
        schema = self._definitions.get(shape.schema.get("$ref", "").rpartition("/")[2], shape.schema)
        return {**schema, "$defs": self._definitions} if self._definitions else schema

    def of(self, annotation: Any) -> Shape:
        try:
            return self._shape(annotation)
        except Unsupported as problem:
            if self._warnings is None:
                raise
            self._warnings.append(f"the schema allows any value in place of {problem}.")
            return _ANYTHING

    def _shape(self, annotation: Any) -> Shape:
        origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
        if annotation is Any or annotation is object or isinstance(annotation, typing.TypeVar):
            return _ANYTHING
        if isinstance(annotation, (str, typing.ForwardRef)):
            return self._forward(annotation if isinstance(annotation, str) else annotation.__forward_arg__)
        if self._is_pydantics(origin, arguments):
            return self._pydantic(annotation)
        if origin is typing.Annotated:
            schema, build = self.of(arguments[0])
            notes = [note for note in arguments[1:] if isinstance(note, str)]
            return Shape({**schema, "description": notes[0]} if notes else schema, build)
        if getattr(origin, "_name", None) in _QUALIFIERS and arguments:
            return self.of(arguments[0])
        if origin is typing.Union or origin is getattr(sys.modules["types"], "UnionType", typing.Union):
            # A model ignores members that it does not know, so the first that fits may not be the one that fits best.
            models = [each for each in arguments if each is not type(None)]
            if len(models) > 1 and all(self._is_pydantics(each, ()) for each in models):
                return self._pydantic(annotation)
            return self._union(arguments)
        if origin is typing.Literal or getattr(origin, "_name", None) == "Literal":
            return _choice([(each.value if isinstance(each, enum.Enum) else each, each) for each in arguments])
        if hasattr(annotation, "__supertype__"):
            return self.of(annotation.__supertype__)
        if type(origin).__name__ == "TypeAliasType":
            return self._named(annotation, lambda: self.of(_filled(origin.__value__, _bound(annotation))))
        if origin is None or isinstance(origin, type):
            return self._class(annotation, origin or type(None), arguments)
        raise Unsupported(repr(annotation))

    def _forward(self, text: str) -> Shape:
        """As in `Json = Union[int, list["Json"]]`."""
        try:
            meant = eval(text, self._names)
        except Exception as error:
            raise Unsupported(f"{text!r}, which cannot be read ({error})") from None
        return self._named(text, lambda: self.of(meant))

    def _class(self, annotation: Any, kind: Any, arguments: tuple[Any, ...]) -> Shape:
        if kind in _JSON_TYPES:
            numbers: dict[type, Any] = {int: _whole, float: float}
            kinds = (int, float) if kind in numbers else (kind,)
            return _converted({"type": _JSON_TYPES[kind]}, kinds, numbers.get(kind, lambda value: value))
        if kind in _SEQUENCES:
            return self._sequence(_SEQUENCES[kind], arguments[0] if arguments else Any)
        if kind is tuple:
            is_open = not arguments or arguments[-1] is Ellipsis
            return self._sequence(tuple, (*arguments, Any)[0]) if is_open else self._tuple(arguments, tuple)
        if kind in _MAPPINGS:
            return self._mapping(_MAPPINGS[kind], *(arguments or (str, Any)))
        if issubclass(kind, enum.Enum):
            return _choice([(member.value, member) for member in kind])
        if hasattr(kind, "__dataclass_fields__"):
            return self._named(annotation, lambda: self._dataclass(kind, _hints(annotation)))
        if issubclass(kind, dict) and hasattr(kind, "__total__"):
            return self._named(annotation, lambda: self._typed_dict(kind, _hints(annotation)))
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            parts = [_hints(annotation).get(name, Any) for name in vars(kind).get("_fields", ())]
            return self._named(annotation, lambda: self._tuple(parts, lambda values: kind(*values)))
        return self._from_text(kind)

    def _from_text(self, kind: Any) -> Shape:
        def text(form: str, convert: Callable[[str], Any]) -> Shape:
            # The type has the last word, as it takes more than the format does: a time with no zone, say.
            return _converted(
                {"type": "string", **({} if self._warnings is None else {"format": form})}, (str,), convert
            )

        def moment(value: str) -> Any:
            return kind.fromisoformat(_plain_moment(value))

        def exact(value: Any) -> Any:
            number = kind(value if isinstance(value, (str, int)) else repr(value))
            if not number.is_finite():
                raise ValueError("it is not a finite number")
            return number

        for name, form in (("datetime", "date-time"), ("date", "date"), ("time", "time")):
            if _is(kind, "datetime", name):
                return text(form, moment)
        if _is(kind, "uuid", "UUID"):
            return text("uuid", kind)
        if _is(kind, "pathlib", "PurePath"):
            return text("path", kind)
        if _is(kind, "decimal", "Decimal"):
            return _converted({"type": ["number", "string"]}, (int, float, str), exact)
        if kind is bytes:
            schema, base64 = {"type": "string", "contentEncoding": "base64"}, import_standard("base64")
            return _converted(schema, (str,), lambda value: base64.b64decode(value, validate=True))
        raise Unsupported(f"the type {kind.__qualname__}")

    def _union(self, members: tuple[Any, ...]) -> Shape:
        shapes = [self.of(member) for member in members]

        # A datetime would also take a date's text.
        tried = [shape for _, shape in sorted(zip(members, shapes), key=lambda it: _is(it[0], "datetime", "datetime"))]

        def build(value: Any, path: Path) -> Any:
            if type(value) in _JSON_TYPES and type(value) in members:
                return value
            failures = []
            for shape in tried:
                try:
                    return shape.build(value, path)
                except Mismatch as failure:
                    failures.append(failure)
            raise max(failures, key=lambda failure: (len(failure.path), not failure.message.startswith("expected")))

        return Shape({"anyOf": [shape.schema for shape in shapes]}, build)

    def _sequence(self, kind: type, item: Any) -> Shape:
        schema, build_item = self.of(item)

        def build(value: Any, path: Path) -> Any:
            items = [build_item(each, (*path, index)) for index, each in enumerate(_expect(value, (list,), path))]
            try:
                return kind(items)
            except TypeError as error:
                raise Mismatch(path, str(error)) from None

        return Shape({"type": "array", "items": schema}, build)

    def _tuple(self, parts: abstract.Sequence[Any], make: Callable[[list[Any]], Any]) -> Shape:
        shapes = [self.of(part) for part in parts]

        def build(value: Any, path: Path) -> Any:
            if len(_expect(value, (list,), path)) != len(shapes):
                raise Mismatch(path, f"expected {len(shapes)} items")
            return make([shape.build(value[index], (*path, index)) for index, shape in enumerate(shapes)])

        size = dict.fromkeys(("minItems", "maxItems"), len(shapes))
        return Shape({"type": "array", "prefixItems": [shape.schema for shape in shapes], **size}, build)

    def _mapping(self, kind: type, key: Any, item: Any) -> Shape:
        # JSON has only text for keys.
        keys = self.of(key)
        if keys.schema.get("type") in ("integer", "number"):
            number, build_key = _converted({}, (str,), int if keys.schema["type"] == "integer" else float), keys.build
            keys = Shape({}, lambda name, path: build_key(number.build(name, path), path))
        schema, build_item = self.of(item)

        def build(value: Any, path: Path) -> Any:
            pairs = _expect(value, (dict,), path).items()
            return kind((keys.build(name, (*path, name)), build_item(each, (*path, name))) for name, each in pairs)

        return Shape({"type": "object", **({"additionalProperties": schema} if schema else {})}, build)

    def members(self, members: dict[str, Member], is_open: bool, make: Callable[[dict[str, Any]], Any]) -> Shape:
        """An object. One that `is_open` passes on members that it does not know."""
        shapes = {name: self.of(member.accepted()) for name, member in members.items()}
        required = [name for name, member in members.items() if member.is_required]
        properties = {name: {**shapes[name].schema, **self._notes(member)} for name, member in members.items()}

        def build(value: Any, path: Path) -> Any:
            _expect(value, (dict,), path)
            for name in [name for name in required if name not in value][:1]:
                raise Mismatch((*path, name), "it is missing")
            for name in [name for name in value if name not in shapes and not is_open][:1]:
                raise Mismatch((*path, name), "the handler takes no such member")
            built = {name: shapes.get(name, _ANYTHING).build(each, (*path, name)) for name, each in value.items()}
            try:
                return make(built)
            except ValueError as error:  # as `__post_init__` raises
                raise Mismatch(path, str(error)) from None

        schema = {"type": "object", "properties": properties, **({"required": required} if required else {})}
        return Shape(schema if is_open else {**schema, "additionalProperties": False}, build)

    def _notes(self, member: Member) -> Schema:
        if self._warnings is None:
            return {}
        notes: Schema = {"description": member.description} if isinstance(member.description, str) else {}
        try:
            dump(member.default)
        except InvalidOutput:
            return notes
        return {**notes, "default": member.default}

    def _dataclass(self, kind: Any, hints: dict[str, Any]) -> Shape:
        dataclasses, members = import_standard("dataclasses"), {}
        for name, hint in hints.items():
            field = kind.__dataclass_fields__.get(name)
            is_argument = isinstance(hint, dataclasses.InitVar)
            is_kept = field in dataclasses.fields(kind)
            if not (is_kept if self._is_output else is_argument or (is_kept and field.init)):
                continue
            has_default = field.default is not dataclasses.MISSING
            is_required = not has_default and field.default_factory is dataclasses.MISSING
            default = field.default if has_default else NO_DEFAULT
            members[name] = Member(
                hint.type if is_argument else hint, is_required, default, field.metadata.get("description")
            )
        return self._documented(kind, self.members(members, False, lambda values: kind(**values)))

    def _typed_dict(self, kind: Any, hints: dict[str, Any]) -> Shape:
        def is_required(name: str, hint: Any) -> bool:
            # The class itself cannot see a qualifier in an annotation that is a string.
            qualifier = getattr(typing.get_origin(hint), "_name", None)
            return qualifier == "Required" or (qualifier != "NotRequired" and name in kind.__required_keys__)

        members = {name: Member(hint, is_required(name, hint)) for name, hint in hints.items()}
        return self._documented(kind, self.members(members, True, dict))

    def _documented(self, kind: Any, shape: Shape) -> Shape:
        text = vars(kind).get("__doc__")
        # A dataclass with no docstring gets its signature as one.
        if self._warnings is None or not isinstance(text, str) or text.startswith(f"{kind.__name__}("):
            return shape
        return Shape({"description": import_standard("inspect").cleandoc(text), **shape.schema}, shape.build)

    def _named(self, annotation: Any, make: Callable[[], Shape]) -> Shape:
        """For a type that may hold itself, and then gets a definition."""
        origin = typing.get_origin(annotation) or annotation
        key = (origin, repr(typing.get_args(annotation)))
        if key in self._open:
            self._recursive.add(key)
            reference = {"$ref": f"#/$defs/{self._open[key]}"}
            return Shape(reference, lambda value, path: self._finished[key].build(value, path))
        if key not in self._finished:
            taken = {*self._open.values(), *self._definitions}
            stem = getattr(origin, "__name__", "Alias")
            name = self._open[key] = stem + (str(len(taken)) if stem in taken else "")
            try:
                self._finished[key] = make()
            finally:
                del self._open[key]
            if key in self._recursive:
                self._definitions[name] = self._finished[key].schema
        return self._finished[key]

    def _is_pydantics(self, origin: Any, arguments: tuple[Any, ...]) -> bool:
        if not hasattr(sys.modules.get("pydantic"), "TypeAdapter"):
            return False
        if origin is typing.Annotated:
            return not all(isinstance(note, str) for note in arguments[1:])
        return hasattr(origin, "__get_pydantic_core_schema__") or hasattr(origin, "__pydantic_validator__")

    def _pydantic(self, annotation: Any) -> Shape:
        pydantic = sys.modules["pydantic"]
        adapter, schema = pydantic.TypeAdapter(annotation), {}
        if self._warnings is not None:
            try:
                mode = "serialization" if self._is_output else "validation"
                schema = adapter.json_schema(mode=mode, by_alias=not self._is_output or _dumps_aliases(annotation))
            except pydantic.PydanticUserError:
                raise Unsupported(f"{annotation!r}, which pydantic cannot describe") from None
            own = schema.get("$defs", {})
            if any(self._definitions.get(name, each) != each for name, each in own.items()):
                raise Unsupported(f"{annotation!r}, as one of its models has the name of another")
            self._definitions.update(schema.pop("$defs", {}))

        def build(value: Any, path: Path) -> Any:
            try:
                return adapter.validate_json(dump(value))
            except pydantic.ValidationError as failure:
                places = [(_place(error, value), error["msg"]) for error in failure.errors()]
                place, message = max(places, key=lambda found: len(found[0]))
                raise Mismatch((*path, *place), message) from None

        return Shape(schema, build)


def _dumps_aliases(annotation: Any) -> bool:
    """A result has the fields' own names, unless the model's configuration says otherwise."""
    own = getattr(annotation, "model_config", {}).get("serialize_by_alias")
    return bool(own) or any(map(_dumps_aliases, typing.get_args(annotation)))


def _place(error: dict[str, Any], value: Any) -> list[Any]:
    """pydantic's path also names the members of unions, which are no steps in the input."""
    steps = []
    for step in error["loc"]:
        if (type(value) is dict and step in value) or (type(value) is list and step in range(len(value))):
            steps.append(step)
            value = value[step]
    return [*steps, error["loc"][-1]] if error["type"] == "missing" else steps


def _bound(annotation: Any) -> dict[Any, Any]:
    """What the type variables of a generic stand for, as `T` does for `int` in `Page[int]`."""
    return dict(zip(getattr(typing.get_origin(annotation), "__parameters__", ()), typing.get_args(annotation)))


def _filled(hint: Any, bound: dict[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar):
        return bound.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if typing.get_origin(hint) else ()
    return hint[tuple(bound.get(each, each) for each in variables)] if variables and bound else hint


def _hints(annotation: Any) -> dict[str, Any]:
    """The annotations of a class's members, with the type arguments that it and its bases were given."""
    kind, bound = typing.get_origin(annotation) or annotation, _bound(annotation)
    try:
        hints = typing.get_type_hints(kind, include_extras=True)
    except Exception as error:
        raise Unsupported(f"the type {kind.__qualname__}, whose annotations cannot be read ({error})") from None
    for base in vars(kind).get("__orig_bases__", kind.__bases__):
        if isinstance(typing.get_origin(base) or base, type) and (inherited := _hints(base)):
            unfilled = typing.get_type_hints(typing.get_origin(base) or base, include_extras=True)
            hints.update({name: hint for name, hint in inherited.items() if hints.get(name) == unfilled[name]})
    return {name: _filled(hint, bound) for name, hint in hints.items()}
