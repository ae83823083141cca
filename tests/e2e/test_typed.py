"""Typed inputs, and `handler describe`."""

import http.server
import json
import threading
import time
from pathlib import Path

import jsonschema
import pytest
from conftest import descendants, tool, wait_until
from registry import machines_own_registries
from serving import Server, in_background
from test_packages import block

pytestmark = pytest.mark.timeout(900)

ORDER = '''
from __future__ import annotations
import datetime, decimal, enum, uuid
from dataclasses import dataclass, field
from typing import Literal, Optional, TypedDict, Union

class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"

class Address(TypedDict):
    city: str

@dataclass
class Line:
    sku: str
    price: float
    count: int = 1

@dataclass
class Order:
    """What a customer bought."""
    lines: list[Line]
    speed: Speed = Speed.SLOW
    due: Optional[datetime.date] = None
    placed: Optional[datetime.datetime] = None
    address: Optional[Address] = None
    reference: Union[int, str] = 0
    currency: Literal["EUR", "USD"] = "EUR"
    tip: decimal.Decimal = decimal.Decimal(0)
    key: Optional[uuid.UUID] = None
    parts: list[Order] = field(default_factory=list)

def handler(order: Order) -> list[str]:
    """Prices an order."""
    print("called")
    return [repr(order.lines), order.speed.name, repr(order.due), str(order.placed and order.placed.utcoffset()),
            repr(order.address), repr(order.reference), repr(order.tip), type(order.key).__name__,
            repr([part.lines[0] for part in order.parts])]
'''
LINE = {"sku": "A", "price": 2}
FULL_ORDER = {
    "lines": [LINE],
    "speed": "fast",
    "due": "2024-02-29",
    "placed": "2024-02-28T10:00:00Z",
    "address": {"city": "Oslo"},
    "reference": "7",
    "tip": 0.1,
    "key": "12345678-1234-5678-1234-567812345678",
    "parts": [{"lines": [LINE]}],
}
BUILT_LINES = "[Line(sku='A', price=2.0, count=1)]"
BUILT_ORDER = [
    *[BUILT_LINES, "FAST", "datetime.date(2024, 2, 29)", "0:00:00"],
    *["{'city': 'Oslo'}", "'7'", "Decimal('0.1')", "UUID", BUILT_LINES],
]
BAD_PRICE = {"lines": [LINE, {"sku": "B", "price": "free"}]}
# Each is an input, the place that does not fit, and a part of the reason.
BAD_ORDERS = [
    (BAD_PRICE, "lines[1].price", "expected number"),
    ({}, "lines", "missing"),
    ({"lines": [{"sku": "A"}]}, "lines[0].price", "missing"),
    ({"lines": [{**LINE, "count": 1.5}]}, "lines[0].count", "expected integer"),
    ({"lines": [{**LINE, "count": True}]}, "lines[0].count", "expected integer"),
    ({"lines": [], "sped": "fast"}, "sped", "no such member"),
    ({"lines": [], "speed": "FAST"}, "speed", '"fast"'),
    ({"lines": [], "currency": "NOK"}, "currency", '"EUR"'),
    ({"lines": [], "due": "2023-02-29"}, "due", "range"),
    ({"lines": [], "address": {"city": 1}}, "address.city", "expected string"),
    ({"lines": [], "reference": []}, "reference", "expected integer or string"),
    ({"lines": [], "tip": "NaN"}, "tip", "finite"),
    ({"lines": [], "parts": [{"lines": [], "parts": [BAD_PRICE]}]}, "parts[0].parts[0].lines[1].price", "number"),
]
IMPORTS = "import datetime, enum\nfrom dataclasses import dataclass\nfrom typing import *\n"
SHOW = "\ndef handler(input: Input): return repr(input)"
PYDANTIC = f"""{block("pydantic")}
import datetime
from pydantic import BaseModel, Field
class Line(BaseModel):
    price: float = Field(gt=0, description="In euros.")
class Order(BaseModel):
    lines: list[Line]
    due: datetime.date | None = None
def handler(order: Order) -> Line:
    print("called")
    return [repr(order.lines), repr(order.due)]
"""
LINES_SCHEMA = {
    "type": "object",
    "properties": {"lines": {"type": "array", "items": {"$ref": "#/$defs/line"}}},
    "required": ["lines"],
    "$defs": {"line": {"type": "object", "properties": {"price": {"type": "number", "minimum": 0}}}},
}
ZOD = f"""{block("zod", sign="//")}
import {{ z }} from "zod";
export const inputSchema = z.object({{
  lines: z.array(z.object({{ price: z.number(), count: z.number().default(1) }})),
  due: z.string().transform((text) => new Date(text)).optional(),
}});
export const outputSchema = z.array(z.number());
export function handler(order: z.infer<typeof inputSchema>) {{
  console.log("called");
  return [order.lines[0].count, order.due.getUTCFullYear()];
}}
"""
BACKTRACKS, NEVER_MATCHES = {"type": "string", "pattern": "^(a+)+$"}, "a" * 60 + "!"


def exporting(schema):
    return f"""
        export const inputSchema = {json.dumps(schema)};
        export const outputSchema = {{ type: "object" }};
        /** Gives its input back.
         * @param input anything */
        export function handler(input) {{ console.log("called"); return input; }}"""


@pytest.fixture(scope="module")
def server(make_module_handler):
    runner = make_module_handler()
    runner.env |= machines_own_registries()
    return Server(runner, "--allow-install", "--allow-reuse")


@pytest.fixture
def website():
    """A server on this machine that gives a schema to anyone, and notes the paths that were asked for."""

    class Pages(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pages) as site:
        site.asked, site.address = [], f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        yield site
        site.shutdown()


def typed(server, source, input, language="python", **fields):
    body = {"language": language, "source": source, "input": input, "typed": True, **fields}
    return server.request("POST", "/v1/run", body).json


def output(outcome):
    assert outcome["ok"], outcome["error"]
    return outcome["output"]


def assert_mismatch(outcome, place, reason=""):
    assert not outcome["ok"], outcome["output"]
    error = outcome["error"]
    assert (error["kind"], error["type"]) == ("invalid_request", "InputMismatch"), error
    assert reason in error["message"].partition(f"schema at {place}: " if place else "schema: ")[2], error
    assert (f" at {place}: " if place else "schema: ") in error["message"], error
    assert "called" not in outcome["stdout"]


def describe(runner, name, source, *args, **options):
    done = runner("describe", runner.write(name, source), *args, **{"timeout": 800, **options})
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("where", ["python-oldest", "python-recent", "python-newest", "wasi"])
def test_a_dataclass_is_described_checked_and_built(handler, where):
    flags = ["--runtime", "wasi"] if where == "wasi" else ["--python", tool(where, "python3")]
    found = describe(handler, "order.py", ORDER, *flags)
    assert (found["name"], found["description"]) == ("order", "Prices an order.")
    assert found["output_schema"] == {"type": "array", "items": {"type": "string"}}
    schema = found["input_schema"]
    assert (schema["description"], schema["required"]) == ("What a customer bought.", ["lines"])
    assert schema["properties"]["speed"] == {"type": "string", "enum": ["slow", "fast"], "default": "slow"}
    assert {"type": "string", "format": "date"} in schema["properties"]["due"]["anyOf"]
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate(FULL_ORDER, schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid({"lines": [], "parts": [BAD_PRICE]})

    server = Server(handler, *flags)
    assert output(typed(server, ORDER, FULL_ORDER)) == BUILT_ORDER
    for input, place, reason in BAD_ORDERS:
        assert_mismatch(typed(server, ORDER, input), place, reason)
    source = "def main(city: str, days: int = 3, *, unit: 'list[str]' = None): return [city, days, unit]"
    assert output(typed(server, source, {"city": "Oslo", "days": 2.0}, style="named")) == ["Oslo", 2, None]
    assert_mismatch(typed(server, source, {"city": "Oslo", "unit": [1]}, style="named"), "unit[0]", "expected string")
    assert_mismatch(typed(server, source, {}, style="named"), "city", "missing")


def test_the_command_checks_only_when_it_or_the_source_says_so(handler):
    source = "def handler(input: list[int]): return input"
    assert output(handler.python(source, "--input", '["a"]')) == ["a"]
    assert_mismatch(handler.python(source, "--input", '["a"]', "--typed"), "[0]", "expected integer")
    declared = "# /// script\n# [tool.handler]\n# typed = true\n# ///\n"
    assert_mismatch(handler.python(declared + source, "--input", '["a"]'), "[0]", "expected integer")


def test_named_parameters_are_described_without_the_context(handler):
    source = "def main(city: str, context, days: int = 3, note=None) -> dict[str, float]: ..."
    found = describe(handler, "forecast.py", source, "--style", "named")
    assert found["input_schema"] == {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer", "default": 3},
            "note": {"default": None},
        },
        "required": ["city"],
        "additionalProperties": False,
    }
    assert found["output_schema"] == {"type": "object", "additionalProperties": {"type": "number"}}


def test_a_typed_dict_knows_its_optional_members_through_string_annotations(server):
    source = f"from __future__ import annotations\n{IMPORTS}"
    source += f"class Input(TypedDict):\n    id: int\n    day: NotRequired[datetime.date]{SHOW}"
    assert output(typed(server, source, {"id": 1, "more": 2})) == "{'id': 1, 'more': 2}"
    assert "datetime.date(2024, 1, 2)" in output(typed(server, source, {"id": 1, "day": "2024-01-02"}))
    assert_mismatch(typed(server, source, {"day": "2024-01-02"}), "id", "missing")


PAYMENTS = """
@dataclass
class Card:
    kind: Literal["card"]
    number: str
@dataclass
class Transfer:
    kind: Literal["transfer"]
    account: int
Input = list[Card | Transfer]"""
PAGE = "T = TypeVar('T')\n@dataclass\nclass Page(Generic[T]):\n    items: list[T]\n"


@pytest.mark.parametrize(
    ("types", "input", "built"),
    [
        (PAYMENTS, [{"kind": "transfer", "account": 1}], "[Transfer(kind='transfer', account=1)]"),
        ("Input = tuple[int, set[str]]", [1, ["a"]], "(1, {'a'})"),
        ("Input = dict[int, bytes]", {"1": "aGk="}, "{1: b'hi'}"),
        ("Input = dict[enum.IntEnum('Level', 'LOW'), int]", {"1": 2}, "{<Level.LOW: 1>: 2}"),
        ("Input = int", 2**70 + 1, str(2**70 + 1)),
        ("Input = int | None", None, "None"),
        ("type Input = int | list[Input]", [[1]], "[[1]]"),
        ("Input = Union[int, list['Input']]", [[1]], "[[1]]"),
        (PAGE + "Input = Page[datetime.date]", {"items": ["2024-01-02"]}, "Page(items=[datetime.date(2024, 1, 2)])"),
    ],
    ids=["union", "tuple", "keys", "enum keys", "long", "null", "recursive alias", "quoted alias", "generic"],
)
def test_an_annotation_is_built(server, types, input, built):
    assert output(typed(server, IMPORTS + types + SHOW, input)) == built


@pytest.mark.parametrize(
    ("types", "input", "place"),
    [
        (PAYMENTS, [{"kind": "card", "number": 1}], "[0].number"),
        (PAYMENTS, [{"kind": "transfer", "account": "one"}], "[0].account"),
        ("Input = dict[str, int]", {"a b/c": "x"}, '["a b/c"]'),
        ("Input = tuple[int, str]", [1], ""),
        (PAGE + "Input = Page[int]", {"items": ["x"]}, "items[0]"),
        (PAGE + "@dataclass\nclass Input(Page[int]): pass", {"items": ["x"]}, "items[0]"),
        (
            PAGE + "@dataclass\nclass Book(Generic[T]):\n    page: Page[list[T]]\nInput = Book[int]",
            {"page": {"items": [["x"]]}},
            "page.items[0][0]",
        ),
    ],
    ids=["first of a union", "second of a union", "odd key", "tuple", "generic", "generic base", "nested generic"],
)
def test_a_mismatch_names_its_place(server, types, input, place):
    assert_mismatch(typed(server, IMPORTS + types + SHOW, input), place)


def test_a_field_whose_default_is_none_takes_null(server):
    source = f"{IMPORTS}@dataclass\nclass Input:\n    note: str = None{SHOW}"
    assert output(typed(server, source, {"note": None})) == "Input(note=None)"


@pytest.mark.parametrize("python", ["python-oldest", "python-newest"])
def test_every_python_reads_the_times_that_other_languages_write(handler, python):
    source = f"{IMPORTS}def handler(times: list[datetime.datetime]): return [each.isoformat() for each in times]"
    times = ["2024-01-02T10:00:00.123456789Z", "2024-01-02T10:00:00.5+0100", "2024-01-02T10:00:00-0330"]
    flags = ["--typed", "--python", tool(python, "python3"), "--input", json.dumps(times)]
    assert output(handler.outcome(handler.write("times.py", source), *flags)) == [
        "2024-01-02T10:00:00.123456+00:00",
        "2024-01-02T10:00:00.500000+01:00",
        "2024-01-02T10:00:00-03:30",
    ]


@pytest.mark.parametrize("runtime", ["process", "wasi"])
def test_a_handler_that_expects_its_annotated_type_is_told_to_be_typed(server, runtime):
    source = f"{IMPORTS}@dataclass\nclass Order:\n    n: int\ndef handler(order: Order): return order.n"
    assert "typed = true" in typed(server, source, {"n": 1}, typed=False, runtime=runtime)["error"]["hint"]
    plain = source.replace("order: Order", "order: dict")
    assert typed(server, plain, {"n": 1}, typed=False, runtime=runtime)["error"]["hint"] is None


def test_a_dataclass_may_refuse_its_own_values(server):
    types = "@dataclass\nclass Span:\n    days: int\n    def __post_init__(self): raise ValueError('too long')\n"
    assert_mismatch(typed(server, f"{IMPORTS}{types}Input = list[Span]{SHOW}", [{"days": 9}]), "[0]", "too long")


def test_what_cannot_be_checked_is_said(server):
    for language, source in [("python", "def handler(input): return input"), ("node", "exports.handler = (x) => x")]:
        outcome = typed(server, source, 1, language)
        assert (output(outcome), "not checked" in outcome["warnings"][0]) == (1, True)
    source = "import socket\ndef handler(input: socket.socket): return 1"
    error = typed(server, source, 1)["error"]
    assert (error["kind"], "socket" in error["message"]) == ("load", True)
    done = server.runner("describe", server.runner.write("odd.py", source))
    assert (json.loads(done.stdout)["input_schema"], "socket" in done.stderr) == ({}, True)


def test_a_reused_process_checks_each_call_against_its_own_entry(server):
    source = "def count(input: int): return 'count'\ndef greet(input: str): return 'greet'"
    for _ in range(2):
        assert output(typed(server, source, 1, entry="count", reuse="key")) == "count"
        assert output(typed(server, source, "a", entry="greet", reuse="key")) == "greet"
        assert_mismatch(typed(server, source, "a", entry="count", reuse="key"), "", "expected integer")


def test_a_pydantic_model_is_described_checked_and_built(server):
    found = describe(server.runner, "model.py", PYDANTIC)
    assert found["input_schema"]["$defs"]["Line"]["properties"]["price"]["description"] == "In euros."
    assert found["output_schema"]["required"] == ["price"]
    jsonschema.validate({"lines": [LINE]}, found["input_schema"])
    built = output(typed(server, PYDANTIC, {"lines": [LINE], "due": "2024-01-02"}))
    assert built == ["[Line(price=2.0)]", "datetime.date(2024, 1, 2)"]
    assert_mismatch(typed(server, PYDANTIC, BAD_PRICE), "lines[1].price", "number")
    assert_mismatch(typed(server, PYDANTIC, {"lines": [{"price": 0}]}), "lines[0].price", "greater than 0")
    assert_mismatch(typed(server, PYDANTIC, {"lines": [{}]}), "lines[0].price", "required")


def test_a_union_of_pydantic_models_gives_the_one_that_fits_best(server):
    source = f"""{block("pydantic")}
from pydantic import BaseModel
class Listing(BaseModel):
    limit: int = 10
class Search(BaseModel):
    text: str
Input = Listing | Search{SHOW}"""
    assert output(typed(server, source, {"text": "a"})) == "Search(text='a')"


@pytest.mark.parametrize(("by_alias", "key"), [(False, "order_id"), (True, "orderId")])
def test_a_models_output_schema_has_the_names_that_its_result_has(server, by_alias, key):
    source = f"""{block("pydantic")}
from pydantic import BaseModel, Field
class Order(BaseModel, serialize_by_alias={by_alias}):
    order_id: int = Field(alias="orderId")
def handler(order: Order) -> Order: return order"""
    found = describe(server.runner, "aliases.py", source)
    assert (found["input_schema"]["required"], found["output_schema"]["required"]) == (["orderId"], [key])
    assert output(typed(server, source, {"orderId": 1})) == {key: 1}


@pytest.mark.parametrize("parameter", ["days: Annotated[int, Field(gt=0)] = 3", "days: int = Field(3, gt=0)"])
def test_a_named_parameter_may_have_pydantics_constraints(server, parameter):
    source = f"{block('pydantic')}{IMPORTS}from pydantic import Field\ndef main({parameter}): return repr(days)"
    assert_mismatch(typed(server, source, {"days": 0}, style="named"), "days", "greater than 0")
    assert output(typed(server, source, {}, style="named")) == "3"


@pytest.mark.parametrize("where", ["node-oldest", "node-newest", "wasi"])
def test_an_exported_json_schema_is_described_and_checked(handler, where):
    flags = ["--runtime", "wasi"] if where == "wasi" else ["--node", tool(where, "node")]
    source = exporting(LINES_SCHEMA)
    assert describe(handler, "order.mjs", source, *flags) == {
        "name": "order",
        "description": "Gives its input back.",
        "input_schema": LINES_SCHEMA,
        "output_schema": {"type": "object"},
    }
    server = Server(handler, *flags)
    assert output(typed(server, source, {"lines": [LINE]}, "node")) == {"lines": [LINE]}
    assert_mismatch(typed(server, source, BAD_PRICE, "node"), "lines[1].price", "expected number")
    assert_mismatch(typed(server, source, {"lines": [{"price": -1}]}, "node"), "lines[0].price", "less than 0")
    common = "exports.inputSchema = { type: 'string' }; exports.handler = () => console.log('called')"
    assert_mismatch(typed(server, common, 1, "node"), "", "expected string")


@pytest.mark.parametrize("runtime", ["process", "wasi"])
def test_a_zod_schema_is_described_checked_and_built(server, runtime):
    found = describe(server.runner, "order.ts", ZOD, "--runtime", runtime)
    assert found["input_schema"]["properties"]["lines"]["items"]["required"] == ["price"]
    assert found["output_schema"]["items"] == {"type": "number"}
    assert output(typed(server, ZOD, {"lines": [LINE], "due": "2024-06-01"}, "ts", runtime=runtime)) == [1, 2024]
    assert_mismatch(typed(server, ZOD, BAD_PRICE, "ts", runtime=runtime), "lines[1].price", "expected number")


def test_a_mismatch_within_a_zod_union_names_its_place(server):
    source = f"""{block("zod", sign="//")}
import {{ z }} from "zod";
export const inputSchema = z.object({{ to: z.union([z.string(), z.object({{ zip: z.string() }})]) }});
export const handler = (input) => input;"""
    assert_mismatch(typed(server, source, {"to": {"zip": 1}}, "node"), "to.zip", "expected string")


@pytest.mark.parametrize("function", ["async function handler() {}", "function run() {}", "() => 1"])
def test_a_default_export_is_described_by_its_comment(handler, function):
    source = f"// @ts-check\nconst rate = 1;\n/** Bills. */\nexport default {function}"
    assert describe(handler, "bill.mjs", source)["description"] == "Bills."


def test_a_plain_object_of_zod_schemas_lets_no_wrong_input_through(server):
    source = block("zod", sign="//") + "import { z } from 'zod';\nexport const inputSchema = { days: z.number() };\n"
    outcome = typed(server, source + "export const handler = (input) => input", {"days": "three"}, "node")
    assert not outcome["ok"], outcome["output"]


def test_any_standard_schema_checks_and_builds(server):
    source = """
        const validate = async (n) => n > 0 ? { value: -n } : { issues: [{ message: "no", path: [{ key: "a" }, 2] }] };
        export const inputSchema = { "~standard": { version: 1, vendor: "own", validate } };
        export const handler = (input) => input;"""
    assert output(typed(server, source, 1, "node")) == -1
    assert_mismatch(typed(server, source, 0, "node"), "a[2]", "no")


def test_a_secret_stays_out_of_a_mismatch(server):
    source = f"{IMPORTS}Input = datetime.date{SHOW}"
    outcome = typed(server, source, "hunter2-hunter2", secrets={"KEY": "hunter2-hunter2"})
    assert_mismatch(outcome, "", "isoformat")
    assert "hunter2" not in json.dumps(outcome)


def processor_seconds(pid):
    """Of a process's live descendants."""
    ticks = 0
    for each in descendants(pid):
        try:
            ticks += sum(map(int, Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split()[11:13]))
        except OSError:
            continue
    return ticks / 100


@pytest.mark.parametrize("runtime", ["process", "wasi"])
def test_a_pattern_that_backtracks_ends_at_the_time_limit_and_holds_up_no_other_call(server, runtime):
    source = exporting(BACKTRACKS)
    assert output(typed(server, source, "aa", "node", runtime=runtime)) == "aa"
    stuck = in_background(typed, server, source, NEVER_MATCHES, "node", runtime=runtime, timeout_ms=2500, id=runtime)
    wait_until(lambda: runtime in server.runs())
    time.sleep(0.3)
    assert output(typed(server, source, "aa", "node", runtime=runtime)) == "aa"
    assert not stuck.done()
    assert (stuck.result()["error"]["kind"], stuck.result()["stdout"]) == ("timeout", "")

    def is_idle():
        before = processor_seconds(server.process.pid)
        time.sleep(0.3)
        return processor_seconds(server.process.pid) - before < 0.03

    wait_until(is_idle, 10)
    assert output(typed(server, source, "aa", "node", runtime=runtime)) == "aa"


@pytest.mark.parametrize("runtime", ["process", "wasi"])
def test_an_unusable_schema_is_an_error_and_nothing_is_fetched(server, website, runtime):
    loop = {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}}
    remote = {"$ref": f"http://{website.address}/schema.json"}
    for schema in [{"$ref": "#"}, loop, remote, {"pattern": "("}, "text"]:
        outcome = typed(server, exporting(schema), "a", "node", runtime=runtime)
        assert (outcome["error"]["kind"], outcome["stdout"]) == ("load", ""), (schema, outcome["error"])
        assert "schema" in outcome["error"]["message"]
        assert output(typed(server, exporting({"type": "string"}), "a", "node", runtime=runtime)) == "a"
    assert website.asked == []


def test_a_remote_reference_is_not_fetched_even_with_a_grant(handler, website):
    schema, grant = {"$ref": f"http://{website.address}/schema.json"}, ["--net", website.address]
    assert describe(handler, "remote.mjs", exporting(schema), *grant)["input_schema"] == schema
    assert handler.outcome("remote.mjs", "--typed", *grant)["error"]["kind"] == "load"
    assert website.asked == []


def test_python_is_checked_on_a_machine_without_node(handler):
    handler.env["PATH"] = str(handler.mkdir("empty"))
    flags = ["--python", tool("python-recent", "python3")]
    assert handler.node("exports.handler = () => 1")["error"]["kind"] == "unavailable"
    assert describe(handler, "order.py", ORDER, *flags)["input_schema"]["required"] == ["lines"]
    assert output(handler.outcome("order.py", "--typed", "--input", json.dumps(FULL_ORDER), *flags)) == BUILT_ORDER
    assert_mismatch(handler.outcome("order.py", "--typed", "--input", json.dumps(BAD_PRICE), *flags), "lines[1].price")


def test_describing_has_none_of_the_effects_that_a_call_is_granted(handler, website):
    folder, workspace = handler.mkdir("out"), handler.mkdir("space")
    source = f"""
import json, os, urllib.request
def works(action):
    try:
        action()
    except OSError:
        return False
    return True
seen = {{
    "network": works(lambda: urllib.request.urlopen("http://{website.address}/", timeout=5)),
    "write": works(lambda: open("{folder}/file", "w")),
    "workspace": works(lambda: open("{workspace}/file", "w")),
    "secret": os.environ["KEY"][::-1] == "2retnuh-2retnuh",
}}
def handler(input): return seen
handler.__doc__ = json.dumps(seen)
"""
    flags = ["--net", website.address, "--write", folder, "--workspace", workspace, "--secret", "KEY"]
    env, effects = {"KEY": "hunter2-hunter2"}, ["network", "write", "workspace", "secret"]
    found = describe(handler, "busy.py", source, *flags, env=env)
    assert json.loads(found["description"]) == dict.fromkeys(effects, False)
    assert (website.asked, list(folder.iterdir()), list(workspace.iterdir())) == ([], [], [])
    assert output(handler.outcome("busy.py", *flags, env=env)) == dict.fromkeys(effects, True)


def test_describing_has_a_time_limit_and_calls_nothing(handler):
    done = handler("describe", handler.write("stuck.py", "while True: pass"), "--timeout", "500ms", timeout=30)
    assert (done.returncode != 0, done.stdout, "time limit" in done.stderr) == (True, "", True), done.stderr
    source = '"""Never returns."""\nprint("noise")\ndef handler(input):\n    while True: pass'
    assert describe(handler, "spin.py", source, timeout=30) == {
        "name": "spin",
        "description": "Never returns.",
        "input_schema": None,
        "output_schema": None,
    }


def test_a_folder_is_described_by_its_name_and_its_manifests_entry(handler):
    handler.write("report/pyproject.toml", "[tool.handler]\nentry = 'make'")
    handler.write("report/models.py", "Year = int")
    handler.write("report/handler.py", "from .models import Year\ndef make(year: Year): ...")
    found = json.loads(handler("describe", "report").stdout)
    assert (found["name"], found["input_schema"]) == ("report", {"type": "integer"})
    done = handler("describe", "report", "--entry", "missing")
    assert (done.returncode != 0, "missing" in done.stderr) == (True, True)
