"""What a server serves from its folder of handlers, what it says of each, and what a profile refuses."""

import base64
import json
import time

import jsonschema
import pytest
from mcp_client import over_http, over_stdio
from serving import Server
from test_typed import BAD_PRICE, LINE, LINES_SCHEMA, ORDER, assert_mismatch, exporting, output

TYPED = "# /// script\n# [tool.handler]\n# typed = true\n# ///\n"
SHELL = "echo '\"shell\"'"
TYPESCRIPT = "export const handler = (): string => 'typescript'"
PYTHON = "def handler(input): return 'python'"
SHAPES = """
from dataclasses import dataclass
@dataclass
class Circle:
    radius: float
@dataclass
class Square:
    side: float
"""
SERVED = {
    "order.py": TYPED + ORDER,
    "lines.mjs": exporting(LINES_SCHEMA),
    "total.py": "def handler(numbers: list[int]) -> int: return sum(numbers)",
    "size.mjs": exporting({"oneOf": [{"enum": ["small", "large"]}, {"const": 0}]}),
    "either.py": SHAPES + "def handler(shape: Circle | Square): return shape",
    "maybe.py": SHAPES + "def handler(shape: Circle | None = None): return shape",
    "invoice.py": '''"""Takes the `id` of an order."""\ndef handler(input):\n    """The entry point."""''',
    "nested.mjs": exporting({"type": "array", "items": {"anyOf": [{"type": "number"}, {"$ref": "#"}]}}),
    "older.mjs": exporting({"type": "array", "items": {"$ref": "#/definitions/any"}, "definitions": {"any": {}}}),
    "broken.py": '"""Does not load."""\nraise RuntimeError("no")',
    "greet.ts": TYPESCRIPT,
    "listed.ts": "const run = () => 'typescript';\nexport {\n  run as handler,\n};",
    "both.js": "exports.handler = () => 'javascript'",
    "both.ts": TYPESCRIPT,
    "clean.py": PYTHON,
    "clean.sh": SHELL,
    "clean/handler.py": "def handler(input): return 'folder'",
    "report/handler.py": "from .words import WORD\ndef handler(input): return WORD",
    "report/words.py": "WORD = 'sibling'",
    "chart/handler.ts": "import { word } from './words.js';\nexport const handler = () => word",
    "chart/words.ts": "export const word: string = 'sibling'",
    "backup.sh": "# Copies the books.\n" + SHELL,
    "tools/handler.sh": SHELL,
    "shared/handler.py": PYTHON,
    "bill/handler.py": """
import os
def handler(count: int):
    import rates
    return [count * rates.RATE, os.environ["LEDGER"]]
def refund(input): return "refunded"
""",
    "bill/rates.py": "RATE = 2",
}
HIDDEN = {
    "deploy.sh": SHELL,
    "release/handler.sh": SHELL,
    "money.ts": "export const round = (n: number) => n",
    "migrate.ts": "async function main() {}\nmain()",
    "greet.test.ts": TYPESCRIPT,
    "greet.spec.ts": TYPESCRIPT,
    "greet.d.ts": "export declare function handler(): string",
    "_draft.ts": TYPESCRIPT,
    "utils.ts": TYPESCRIPT,
    "greet.mock.ts": TYPESCRIPT,
    "router.ts": "const handler = () => 1;\nexport const routes = [handler];",
    "seed.ts": "export function main() {}",
    "report.bak/handler.py": PYTHON,
    "mocks/handler.ts": TYPESCRIPT,
    "tests/handler.py": PYTHON,
    "__tests__/handler.ts": TYPESCRIPT,
    "lib/handler.js": "exports.handler = () => 1",
    "node_modules/handler.js": "exports.handler = () => 1",
    ".old/handler.py": PYTHON,
    "data/rates.py": PYTHON,
}
SETTINGS = """
[serve]
expose = ["tools"]
[profiles.billing]
env = { LEDGER = "main" }
typed = true
[handlers.bill]
profile = "billing"
"""


@pytest.fixture(scope="module")
def server(make_module_handler):
    runner = make_module_handler()
    for name, text in {**SERVED, **HIDDEN}.items():
        runner.write(f"handlers/{name}", text)
    (runner.cwd / "handlers/linked").symlink_to(runner.write("outside/handler.py", PYTHON).parent)
    flags = ["--expose", "backup", "--expose", "shared", "--expose", "absent", "--allow-build"]
    return Server(runner, "--handlers", "handlers", *flags, settings=SETTINGS)


@pytest.fixture(scope="module")
def tools(server):
    with over_http(server) as tools:
        yield tools


def call(server, name, input=None):
    return server.request("POST", f"/v1/handlers/{name}", None if input is None else json.dumps(input).encode()).json


def listed(server):
    return {each["name"]: each for each in server.get("/v1/handlers").json["handlers"]}


def name_of(path):
    return path.partition("/")[0] if "/" in path else path.rpartition(".")[0]


@pytest.mark.parametrize(
    ("name", "language", "result"),
    [
        ("greet", "typescript", "typescript"),
        ("listed", "typescript", "typescript"),
        ("report", "python", "sibling"),
        ("chart", "typescript", "sibling"),
        ("both", "node", "javascript"),
        ("clean", "python", "python"),
        ("backup", "shell", "shell"),
        ("tools", "shell", "shell"),
        ("shared", "python", "python"),
    ],
)
def test_a_name_stands_for_one_file_or_folder(server, name, language, result):
    assert output(call(server, name)) == result
    assert listed(server)[name]["language"] == language


def test_shell_scripts_helpers_and_tests_are_not_served(server, tools):
    names = {*map(name_of, HIDDEN), "linked", "words", "report%2Fwords", "report%2Fhandler", "deploy.sh", "greet.ts"}
    for name in names:
        assert server.request("POST", f"/v1/handlers/{name}").status == 404, name
        outcome = server.request("POST", "/v1/run", {"handler": name.replace("%2F", "/")}).json
        assert "there is no handler named" in outcome["error"]["message"], name
    assert not names & listed(server).keys()
    assert not {name.replace(".", "_") for name in names} & tools.list().keys()


def test_the_start_warns_of_an_exposed_name_that_is_not_there(server):
    assert [line["handler"] for line in server.logs("the settings name a handler that is not there")] == ["absent"]


@pytest.mark.parametrize("files", [["twin.ts", "twin/handler.py"], ["pair/handler.py", "pair/handler.js"]])
def test_two_candidates_are_an_error_that_names_both(server, files):
    for name in files:
        server.runner.write(f"handlers/{name}", TYPESCRIPT)
    response = server.request("POST", f"/v1/handlers/{name_of(files[0])}")
    assert (response.status, [name in response.json["error"]["message"] for name in files]) == (503, [True, True])


def test_the_list_carries_descriptions_and_schemas(server):
    found = listed(server)
    assert found["lines"] == {
        "name": "lines",
        "language": "node",
        "description": "Gives its input back.",
        "input_schema": LINES_SCHEMA,
        "output_schema": {"type": "object"},
    }
    described = json.loads(server.runner("describe", "handlers/order.py").stdout)
    assert found["order"] == {**described, "language": "python"}
    assert found["bill"]["input_schema"] == {"type": "integer"}
    assert (found["backup"]["description"], found["backup"]["input_schema"]) == ("Copies the books.", None)
    assert (found["broken"]["description"], found["broken"]["input_schema"]) == ("Does not load.", None)


def test_an_edit_to_a_sibling_module_shows_in_the_next_list_and_the_next_check(server):
    source = "from models.ids import Id\ndef handler(id: Id): return id"
    server.runner.write("handlers/edited/handler.py", TYPED + source)
    for annotation, kind, good, bad in [("int", "integer", 1, "a"), ("str", "string", "a", 1)] * 2:
        server.runner.write("handlers/edited/models/ids.py", f"Id = {annotation}")
        assert listed(server)["edited"]["input_schema"] == {"type": kind}
        assert output(call(server, "edited", good)) == good
        assert_mismatch(call(server, "edited", bad), "", f"expected {kind}")


def test_a_handler_is_loaded_again_for_a_list_only_when_it_changes(server):
    source = "import os\ndef handler(input): pass\nhandler.__doc__ = os.urandom(8).hex()\n"
    for path in ["drawn.py", "thrown/handler.py"]:
        server.runner.write(f"handlers/{path}", source)
        first = listed(server)[name_of(path)]["description"]
        assert listed(server)[name_of(path)]["description"] == first
        server.runner.write(f"handlers/{path}", source + "\n")
        assert listed(server)[name_of(path)]["description"] != first


def test_a_caller_or_the_source_asks_for_the_check(server):
    assert output(call(server, "lines", BAD_PRICE)) == BAD_PRICE
    assert_mismatch(call(server, "lines?typed=true", BAD_PRICE), "lines[1].price")
    response = server.request("POST", "/v1/handlers/order", BAD_PRICE)
    assert response.status == 400
    assert_mismatch(response.json, "lines[1].price")


def test_a_tool_has_its_handlers_schema_and_names_a_mismatch(tools):
    found = tools.list()
    assert found["lines"].input_schema == LINES_SCHEMA
    assert found["order"].description.startswith("Prices an order.")
    assert found["broken"].description.startswith("Does not load.")
    for tool in found.values():
        jsonschema.Draft202012Validator.check_schema(tool.input_schema)
        assert tool.input_schema["type"] == "object"
    assert "Line(sku='A'" in tools.text("order", lines=[LINE])
    assert "lines[1].price" in tools.error("order", **BAD_PRICE)


def test_a_tool_takes_an_input_that_is_no_object_as_one_argument(tools):
    assert tools.list()["total"].input_schema["properties"] == {
        "input": {"type": "array", "items": {"type": "integer"}}
    }
    assert tools.text("total", input=[1, 2]) == "3"
    assert tools.text("size", input="small").splitlines()[0] == '"small"'
    assert json.loads(tools.text("lines", input=[1, 2]).splitlines()[0]) == {"input": [1, 2]}


@pytest.mark.parametrize("name", ["nested", "older"])
def test_references_hold_in_a_schema_that_becomes_one_argument(tools, name):
    jsonschema.validate({"input": [1, [2]]}, tools.list()[name].input_schema)


def test_a_tool_keeps_the_comment_at_the_top_of_its_file(tools):
    assert "Takes the `id` of an order." in tools.list()["invoice"].description


@pytest.mark.parametrize("name", ["maybe", "either"])
def test_a_tool_whose_input_is_a_union_says_what_to_pass(tools, name):
    tool = tools.list()[name]
    assert "radius" in json.dumps(tool.input_schema) + tool.description


def test_run_handler_takes_modules_an_entry_and_the_check(tools):
    source = "from rates import RATE\ndef price(count: int): return count * RATE"
    arguments = {"language": "python", "source": source, "modules": {"rates.py": "RATE = 2"}, "entry": "price"}
    assert tools.text("run_handler", input=4, typed=True, **arguments) == "8"
    assert "expected integer" in tools.error("run_handler", input="4", typed=True, **arguments)


def test_a_malformed_schema_stays_out_of_the_list_of_tools(handler):
    handler.write("handlers/good.mjs", exporting(LINES_SCHEMA))
    handler.write("handlers/flag.mjs", exporting({"type": "object", "properties": {"a": {}}, "required": True}))
    handler.write("handlers/short.mjs", exporting({"type": "object", "properties": {"a": "string"}}))
    handler.write("handlers/huge.mjs", exporting({"type": "object", "description": "a" * 300_000}))
    handler.write("handlers/deploy.sh", SHELL)
    with over_stdio(handler, "--handlers", "handlers", "--expose", "deploy") as tools:
        found = tools.list()
        assert (found["good"].input_schema, tools.text("deploy")) == (LINES_SCHEMA, '"shell"')
        for tool in found.values():
            jsonschema.Draft202012Validator.check_schema(tool.input_schema)


def test_a_handler_that_never_loads_costs_the_others_neither_their_schemas_nor_every_list_a_wait(handler):
    handler.write("handlers/total.py", SERVED["total.py"])
    handler.write("handlers/watch.py", '"""Polls."""\nimport time\ntime.sleep(200)')
    server = Server(handler, "--handlers", "handlers")
    assert listed(server)["total"]["output_schema"] == {"type": "integer"}
    began, found = time.monotonic(), listed(server)
    assert (found["total"]["output_schema"], found["watch"]["description"]) == ({"type": "integer"}, "Polls.")
    assert time.monotonic() - began < 5


def test_a_list_gives_a_profiles_handler_neither_its_secrets_nor_its_folder_to_write(handler):
    books = handler.mkdir("books")
    source = f"""
import contextlib, os
with contextlib.suppress(OSError):
    open("{books}/entry", "w").close()
def handler(input): return handler.__doc__
handler.__doc__ = os.environ["KEY"][::-1]
"""
    handler.write("handlers/bill.py", source)
    settings = f"[profiles.billing]\nsecret = ['KEY']\nwrite = ['{books}']\n[handlers.bill]\nprofile = 'billing'"
    server = Server(handler, "--handlers", "handlers", settings=settings, env={"KEY": "hunter2-hunter2"})
    assert listed(server)["bill"]["description"] not in (None, "2retnuh-2retnuh")
    assert list(books.iterdir()) == []
    assert (output(call(server, "bill")), (books / "entry").exists()) == ("2retnuh-2retnuh", True)


@pytest.mark.parametrize(
    "wish",
    [{"modules": {"rates.py": "RATE = 0"}}, {"entry": "refund"}, {"typed": False}, {"build": True}, {"style": "plain"}],
    ids=lambda wish: next(iter(wish)),
)
def test_a_handler_with_a_profile_takes_no_choice_of_code(server, wish):
    response = server.request("POST", "/v1/run", {"handler": "bill", "input": 1, **wish})
    error = response.json["error"]
    assert (response.status, error["kind"], response.json["started"]) == (403, "denied", False)
    assert f"`{next(iter(wish))}`" in error["message"]


def test_a_profile_holds_against_the_query_and_the_callers_files(server):
    assert output(call(server, "bill", 2)) == [4, "main"]
    assert_mismatch(call(server, "bill", "2"), "", "expected integer")
    for query in ["entry=refund", "typed=false"]:
        assert call(server, f"bill?{query}", 2)["error"]["kind"] == "denied"
    files = {"rates.py": base64.b64encode(b"RATE = 0").decode()}
    for runtime in ["process", "wasi"]:
        body = {"handler": "bill", "input": 2, "files": files, "runtime": runtime}
        assert output(server.request("POST", "/v1/run", body).json) == [4, "main"]


def test_a_handler_without_a_profile_takes_an_entry(server):
    server.runner.write("handlers/several.py", PYTHON + "\ndef other(input): return 'other'")
    assert output(call(server, "several?entry=other")) == "other"
