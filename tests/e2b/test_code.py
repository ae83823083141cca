"""`run_code` and its contexts."""

import os

import e2b
import pytest
from conftest import until

RICH = """
class Rich:
    def _repr_mimebundle_(self, **_):
        return {"text/plain": "rich", "text/html": "<b>é</b>", "image/png": b"png", "text/csv": "a,b"}
display(Rich())
{"z": 2**70, "a": [1]}
"""


def test_state_output_and_errors(box):
    first = box.run_code("import sys\nx = 20\nprint('a\\u2028é😀')\nprint('b', file=sys.stderr)")
    assert ("".join(first.logs.stdout), "".join(first.logs.stderr), first.results) == ("a\u2028é😀\n", "b\n", [])
    failed = box.run_code("x += 1\nraise KeyError('lost')")
    assert (failed.error.name, failed.error.value) == ("KeyError", "'lost'")
    assert "raise KeyError('lost')" in failed.error.traceback
    last = box.run_code("x * 2")
    assert (last.text, last.error, last.execution_count) == ("42", None, first.execution_count + 2)
    assert box.run_code("'plain'").text == "plain"


def test_results(box):
    shown, main = box.run_code(RICH).results
    assert (shown.is_main_result, shown.text, shown.html, shown.png) == (False, "rich", "<b>é</b>", "cG5n")
    assert shown.extra == {"text/csv": "a,b"}
    assert main.is_main_result and list(main.json.items()) == [("z", 2**70), ("a", [1])]


def test_output_is_streamed(box):
    code = "import os, time\nprint('ready', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)\n1"
    assert box.run_code(code, on_stdout=lambda _: box.files.write("go", "")).text == "1"


def test_variables_and_secrets(box):
    code = "import os; os.environ['FROM_CREATE'] + os.environ.get('OWN', '-')"
    assert (box.run_code(code, envs={"OWN": "2"}).text, box.run_code(code).text) == ("12", "1-")
    said = box.run_code("import os; key = os.environ['A_SECRET']; print(key); display(key); raise Exception(key)")
    assert ("".join(said.logs.stdout), said.results[0].text, said.error.value) == ("***\n", "***", "***")
    assert box.run_code("len(key)").text == str(len(os.environ["A_SECRET"]))


def test_languages(box):
    assert box.run_code("const n = 6; await Promise.resolve(n * 7)", language="js").text == "42"
    assert box.run_code("const m: number = n + 1; m", language="typescript").text == "7"
    said = box.run_code("echo $OWN é; echo no >&2; exit 3", language="bash", envs={"OWN": "2"})
    assert ("".join(said.logs.stdout), "".join(said.logs.stderr)) == ("2 é\n", "no\n")
    assert (said.error.name, said.error.value) == ("Exited", "exit status 3")


def test_contexts(box):
    context = box.create_code_context(cwd="/workspace")
    assert (context.language, context.cwd) == ("python", "/workspace")
    assert context.id in [each.id for each in box.list_code_contexts()]
    assert box.run_code("import os; own = 1; os.getcwd()", context=context).text == "/workspace"
    assert box.run_code("own").error.name == "NameError"
    box.restart_code_context(context)
    again = box.run_code("'own' in globals()", context=context)
    assert (again.text, again.error) == ("False", None)
    box.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        box.run_code("1", context=context)


def test_a_client_that_gives_up_interrupts_the_cell(box):
    box.run_code("import time")
    with pytest.raises(e2b.TimeoutException):
        box.run_code("kept = 5\ntime.sleep(200)", timeout=1)
    assert box.run_code("kept", timeout=30).text == "5"


def test_a_lost_interpreter_is_an_error(box):
    assert "earlier cells are gone" in box.run_code("import os; os._exit(1)").error.value
    pid = box.run_code("import os; os.getpid()")
    assert pid.error is None
    box.commands.run(f"kill -9 {pid.text}")
    until(lambda: not box.commands.run(f"kill -0 {pid.text} && echo alive; true").stdout)
    after = box.run_code("2")
    assert (after.text, after.error.name) == ("2", "StateLost")
    assert box.run_code("3").error is None
