"""Handlers that are folders or come with modules, and entries."""

import os

import pytest
from conftest import LAYERS, wait_until
from projects import NODES, PYTHONS, failure, flags_for, lay_out, output
from serving import Server

PYTHON = {
    "handler.py": """import pathlib
import billing
from . import helper
from .billing.rates import vat
LIMIT = 5
def handler(input):
    from .late import limit
    return [billing.NAME, helper.two(), vat(), limit(), (pathlib.Path(__file__).parent / "note.txt").read_text()]
""",
    "helper.py": "from .one import ONE\ndef two(): return ONE + 1",
    "one.py": "ONE = 1",
    "late.py": "from . import handler\ndef limit(): return handler.LIMIT if handler.__name__ == '__handler__' else 0",
    "billing/__init__.py": "NAME = 'billing'",
    "billing/rates.py": "from ..one import ONE\ndef vat(): return ONE / 4",
    "note.txt": "hello",
}
EXPECTED = ["billing", 2, 0.25, 5, "hello"]


@pytest.fixture(scope="module")
def server(make_module_handler):
    runner = make_module_handler()
    return Server(runner, "--handlers", runner.mkdir("named"), "--allow-reuse")


def call(server, name, **fields):
    return server.request("POST", "/v1/run", {"handler": name, **fields}).json


@pytest.mark.parametrize("interpreter", PYTHONS)
def test_a_folders_modules_packages_and_data_are_found(handler, interpreter):
    outcome = handler.outcome(lay_out(handler, PYTHON), *flags_for(interpreter))
    assert (output(outcome), outcome["stderr"]) == (EXPECTED, "")


SOURCE_LAYOUT = {
    "src/order_tools/__init__.py": "from order_tools.rates import VAT",
    "src/order_tools/rates.py": "VAT = 0.25",
    "src/colorsys.py": "raise RuntimeError('it hides the standard library')",
}


@pytest.mark.parametrize("interpreter", PYTHONS)
def test_the_packages_in_src_import_by_their_own_names(handler, interpreter):
    source = "import colorsys\nfrom order_tools import VAT\ndef handler(input): return VAT"
    folder = lay_out(handler, {**SOURCE_LAYOUT, "handler.py": source})
    assert output(handler.outcome(folder, *flags_for(interpreter))) == 0.25


@pytest.mark.parametrize(
    ("source", "advice"),
    [("import order_tools.absent", ""), ("from importlib.metadata import version; version('order-tools')", "metadata")],
)
def test_no_hint_takes_the_project_for_a_package_to_install(handler, source, advice):
    error = failure(handler.outcome(lay_out(handler, {**SOURCE_LAYOUT, "handler.py": source})), "exception")
    assert advice in (error["hint"] or "") and "--with" not in (error["hint"] or "")


@pytest.mark.parametrize("interpreter", ["python-recent", "wasi"])
def test_a_neighbour_that_imports_the_handler_gets_the_running_one(handler, interpreter):
    files = {
        "handler.py": "import notes\nSEEN = []\ndef handler(input):\n    notes.add()\n    return SEEN",
        "notes.py": "def add():\n    import handler\n    handler.SEEN.append(1)",
    }
    assert output(handler.outcome(lay_out(handler, files), *flags_for(interpreter))) == [1]


def test_an_init_file_may_import_the_handler(handler):
    source = "from .one import ONE\ndef handler(input): return ONE"
    files = {"__init__.py": "from .handler import handler", "handler.py": source, "one.py": "ONE = 1"}
    assert output(handler.outcome(lay_out(handler, files))) == 1


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_workers_of_a_pool_have_the_relative_imports_too(handler, method):
    source = f"""import multiprocessing
from .work import double
def own(n): return double(n) + 1
def handler(input):
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        return pool.map(double, [1]) + pool.map(own, [1])
"""
    folder = lay_out(handler, {"handler.py": source, "work.py": "def double(n): return n * 2"})
    assert output(handler.outcome(folder)) == [2, 3]


@pytest.mark.parametrize("mode", [*LAYERS, "wasi"])
def test_a_folder_is_only_readable_and_its_neighbours_are_not(handler, mode):
    source = """import os
def tried(name, how):
    try:
        return bool(open(os.path.join(os.path.dirname(__file__), name), how))
    except OSError:
        return False
def handler(input): return [tried("own", "r"), tried("own", "a"), tried("../other/own", "r"), tried("link", "r")]
"""
    lay_out(handler, {"handler.py": "handler = len", "own": "x"}, "named/other")
    folder = lay_out(handler, {"handler.py": source, "own": "x"}, "named/app")
    (folder / "link").symlink_to("../other/own")
    server = Server(handler, "--handlers", "named", *(["--runtime", "wasi"] if mode == "wasi" else ["--sandbox", mode]))
    for _ in range(5):
        assert output(call(server, "other")) == 0
        assert output(call(server, "app")) == [True, False, False, False]


def test_a_folder_with_no_handler_or_two_is_refused(handler):
    folder = lay_out(handler, {"main.py": "x = 1"})
    assert "handler.py" in failure(handler.outcome(folder), "invalid_request")["hint"]
    lay_out(handler, {"handler.py": "def handler(input): return 'py'", "handler.ts": "export default () => 'ts'"})
    error = failure(handler.outcome(folder), "invalid_request")
    assert "handler.py or handler.ts" in error["message"] and "--lang" in error["hint"]
    assert output(handler.outcome(folder, "--lang", "ts")) == "ts"


@pytest.mark.parametrize(("name", "kind"), [("handler.py", "invalid_request"), ("requirements.txt", "dependency")])
def test_the_host_reads_nothing_through_a_link_that_leads_out_and_waits_for_no_pipe(handler, name, kind):
    folder = lay_out(handler, {"handler.py": "def handler(input): return 1"})
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(handler.write("outside", "# private\n"))
    assert name in failure(handler.outcome(folder), kind)["message"]
    (folder / name).unlink()
    os.mkfifo(folder / name)
    assert "not a regular file" in failure(handler.outcome(folder), kind)["message"]


EDITED = {
    "python": ("handler.py", "from deep.er import n\ndef handler(input): return n.N", "deep/er/n.py", "N = {}"),
    "typescript": (
        "handler.ts",
        "import { N } from './deep/er/n'; export default () => N",
        "deep/er/n.ts",
        "export const N: number = {}",
    ),
}


@pytest.mark.parametrize("language", EDITED)
@pytest.mark.parametrize("fields", [{}, {"reuse": "same"}, {"runtime": "wasi"}], ids=["fresh", "reused", "wasi"])
def test_an_edit_takes_effect_on_the_next_call(server, language, fields, request):
    own, source, module, text = EDITED[language]
    name = request.node.callspec.id
    for number in range(4):
        lay_out(server.runner, {module: text.format(number), **({} if number else {own: source})}, f"named/{name}")
        outcomes = [call(server, name, **fields) for _ in range(3)]
        assert [output(outcome) for outcome in outcomes] == [number] * 3
    assert outcomes[-1]["usage"]["start"] == ("reused" if "reuse" in fields else "warm")


def test_a_new_module_hides_one_that_a_warm_parent_holds(server):
    source = (
        "import sys\nwarm = 'csv' in sys.modules\nimport csv\ndef handler(input): return [warm, hasattr(csv, 'OWN')]"
    )
    lay_out(server.runner, {"handler.py": source}, "named/hiding")
    wait_until(lambda: output(call(server, "hiding")) == [True, False])
    lay_out(server.runner, {"csv.py": "OWN = 1"}, "named/hiding")
    assert output(call(server, "hiding"))[1]
    assert output(call(server, "hiding", runtime="wasi"))[1]


def test_many_folders_share_their_warm_processes(server):
    for number in range(20):
        files = {"handler.py": "from n import N\ndef handler(input): return N", "n.py": f"N = {number}"}
        lay_out(server.runner, files, f"named/step{number}")
    outcomes = [call(server, f"step{number}") for number in range(20)]
    assert [output(outcome) for outcome in outcomes] == list(range(20))
    assert {outcome["usage"]["start"] for outcome in outcomes[5:]} == {"warm"}


@pytest.mark.parametrize("runtime", ["process", "wasi"])
def test_modules_import_as_if_they_lay_beside_the_source(server, runtime):
    modules = {name: text for name, text in PYTHON.items() if name != "handler.py"}
    outcome = server.run(PYTHON["handler.py"], modules=modules, runtime=runtime)
    assert (output(outcome), outcome["files"]) == (EXPECTED, [])
    modules = {"./lib/a.ts": "export const a: number = 1", "b.cjs": "exports.b = 2"}
    source = "import { a } from './lib/a.js'; import { b } from './b.cjs'; export const handler = () => a + b"
    assert output(server.run(source, "node", modules=modules, runtime=runtime)) == 3
    source, modules = "import lib.bad\n", {"lib/bad.py": "\n1 / 0"}
    error = failure(server.run(source, modules=modules, runtime=runtime), "exception")
    assert error["line"] == 1 and 'File "lib/bad.py", line 2' in error["traceback"]


def test_calls_with_other_modules_or_entries_share_no_process(server):
    source = "import n\ndef handler(input): return n.N\ndef other(input): return -n.N"
    given = [(1, None), (1, None), (2, None), (2, "other")]
    outcomes = [server.run(source, modules={"n.py": f"N = {n}"}, entry=entry, reuse="same") for n, entry in given]
    assert [output(outcome) for outcome in outcomes] == [1, 1, 2, -2]
    assert [outcome["usage"]["start"] == "reused" for outcome in outcomes] == [False, True, False, False]


@pytest.mark.parametrize(
    "paths",
    [
        *([path] for path in ("../a.py", "a/../../b.py", "/tmp/a.py", "", "a//b.py", "a/", "..\\a.py", "a\0.py")),
        ["handler.py"],
        ["x" * 300],
        ["a", "a/b.py"],
        ["a.py", "./a.py"],
    ],
)
def test_a_modules_path_cannot_leave_its_root_or_clash(server, paths):
    outcome = server.run(modules=dict.fromkeys(paths, ""), status=400)
    assert "the module " in failure(outcome, "invalid_request")["message"] and not outcome["started"]


ENTRIES = {
    "py": "from os import getcwd\ndef total(numbers): return sum(numbers)\ndef handler(input): return 'usual'",
    "js": "function total(numbers) { return numbers[0] + numbers[1] }\nexports.handler = () => 'usual'",
    "mjs": "const add = (numbers) => numbers[0] + numbers[1]; export { add as total }",
}


@pytest.mark.parametrize("kind", ENTRIES)
@pytest.mark.parametrize("runtime", ["process", "wasi"])
def test_an_entry_names_the_function_and_a_missing_one_names_the_file(handler, kind, runtime):
    flags = [handler.write(f"steps.{kind}", ENTRIES[kind]), "--input", "[1, 2]", "--runtime", runtime]
    assert output(handler.outcome(*flags, "--entry", "total")) == 3
    message = failure(handler.outcome(*flags, "--entry", "totl"), "load")["message"]
    assert f"steps.{kind} defines no function named `totl`, only" in message and "`total`" in message


@pytest.mark.parametrize("interpreter", NODES)
def test_an_entry_is_never_a_built_in(handler, interpreter):
    path = handler.write("h.js", "module.exports = () => 1; module.exports.delete = () => 2")
    for name in ("setTimeout", "require", "toString", "constructor", "call", "eval", "class"):
        assert failure(handler.outcome(path, "--entry", name, *flags_for(interpreter)), "load"), name
    assert output(handler.outcome(path, "--entry", "delete", *flags_for(interpreter))) == 2


@pytest.mark.parametrize("name", ["a.b", "x});1;({y", "1a", "a b", "²"])
def test_an_entry_that_is_no_name_is_refused(server, name):
    assert failure(server.run("const handler = () => 1", "node", entry=name, status=400), "invalid_request")


def test_the_request_beats_the_source_which_beats_the_manifest_and_the_settings(handler):
    source = "".join(f"def {name}(input): return {name!r}\n" for name in ("flag", "block", "manifest", "setting"))
    handler.user_settings('entry = "setting"')
    folder = lay_out(handler, {"handler.py": source})
    assert output(handler.outcome(folder)) == "setting"
    lay_out(handler, {"pyproject.toml": '[tool.handler]\nentry = "manifest"\nnet = ["any"]'})
    outcome = handler.outcome(folder)
    assert output(outcome) == "manifest" and "ignored: net" in outcome["warnings"][0]
    lay_out(handler, {"handler.py": f'# /// script\n# [tool.handler]\n# entry = "block"\n# ///\n{source}'})
    assert output(handler.outcome(folder)) == "block"
    assert output(handler.outcome(folder, "--entry", "flag")) == "flag"
    files = {
        "handler.js": "exports.add = (a, b) => a + b",
        "package.json": '{"handler": {"entry": "add", "style": "named"}}',
    }
    assert output(handler.outcome(lay_out(handler, files, "js"), "--input", '{"b": 1, "a": 2}')) == 3
