"""The MCP tool `run_cell`, through the official Python client."""

import base64
import re
import uuid

import pytest
from conftest import processes_with, wait_until
from mcp_client import over_http, over_stdio
from registry import Registry
from serving import Server
from test_exec import audit
from test_mcp import PNG

PICTURE = f"""class Picture:
    def __init__(self, data={PNG!r}): self.data = data
    def _repr_png_(self): return self.data
    def __repr__(self): return "a picture"
"""


@pytest.fixture(scope="module")
def runner(make_module_handler):
    return make_module_handler()


@pytest.fixture(scope="module", params=["stdio", "http"])
def tools(request, runner):
    with over_stdio(runner) if request.param == "stdio" else over_http(Server(runner, "--workspace", ".")) as tools:
        yield tools


def test_the_state_lasts_and_the_files_are_the_shells(tools):
    assert tools.text("run_cell", code="n = 2 ** 70\nprint('a')\nn") == f"state: done\nstdout:\na\nvalue:\n{2**70}"
    failed = tools.error("run_cell", code="open('/dev/null')\n{}['sku']", language="")
    assert "error: exception: KeyError: 'sku' (line 2)" in failed and "{}['sku']" in failed
    tools.text("run_cell", code="import os\nopen(os.environ['TMPDIR'] + '/n', 'w').write(str(n))", session=0)
    assert str(2**70) in tools.text("code_execution", action="terminal", code="cat $TMPDIR/n")
    assert "NameError" in tools.error("run_cell", code="n", session="other")
    assert tools.text("run_cell", code="const m: number = 6; m * 7", language="typescript").endswith("value:\n42")
    assert "the state is lost" in tools.error("run_cell", code="os._exit(0)")


def test_figures_are_image_content_within_the_limits(tools):
    text, image = tools.call("run_cell", code=PICTURE + "Picture()").content
    assert text.text == "state: done\nvalue (image 1):\na picture"
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", PNG)
    code = "display(Picture(b'\\x89 no image'), Picture(Picture().data + bytes(3 << 20)), *[Picture()] * 5)"
    text, *images = tools.call("run_cell", code=code).content
    assert len(images) == 4
    assert re.findall(r"left out, as (.*)\)", text.text) == [
        "it is not valid image/png",
        "it is larger than 3 MiB",
        "a result holds only 4",
    ]


def test_a_display_with_no_text_of_its_own_gives_another_form_or_says_that_it_is_left_out(tools):
    code = "from IPython.display import HTML, JSON\ndisplay(HTML('<b>7</b>'), JSON({'a': 1}))\nHTML('x' * 5000)"
    shown, left_out = tools.text("run_cell", code=code).split("\nvalue:\n")
    assert shown == 'state: done\ndisplay 1:\n<b>7</b>\ndisplay 2:\n{"a":1}'
    assert "its text/html is left out" in left_out and "xx" not in left_out


def test_a_long_result_keeps_its_error_and_is_paged(tools):
    text = tools.error("run_cell", code="for n in range(20_000): print(n)\n1 / 0")
    assert len(text) <= 30_000 and "ZeroDivisionError" in text and "\n5000\n" not in text
    id, offset = map(int, re.search(r'"id": (\d+), "offset": (\d+)', text).groups())
    assert "\n5000\n" in tools.text("read_output", id=id, offset=offset)


def test_a_cancel_interrupts_the_cell_and_keeps_the_state(tools):
    marker = f"200.{uuid.uuid4().int}"
    call = tools.start("run_cell", code=f"import subprocess\nkept = 6\nsubprocess.run(['sleep', '{marker}'])")
    wait_until(lambda: processes_with(marker))
    assert tools.error("run_cell", code="kept = 0").startswith("state: busy")
    call.cancel()
    wait_until(lambda: not processes_with(marker))
    assert "the cell was interrupted" in tools.error("run_cell")
    assert tools.text("run_cell", code="kept").endswith("value:\n6")


def test_bad_arguments(tools):
    assert "takes no `code`" in tools.error("run_cell", code="1", interrupt=True)
    assert "has had no cell" in tools.error("run_cell", session="unused")
    assert "cannot be in shell" in tools.error("run_cell", code="true", language="shell")
    assert "cannot have further packages" in tools.list()["run_cell"].description


def until_done(tools, **arguments):
    texts = [tools.text("run_cell", **arguments)]
    wait_until(lambda: texts[-1].startswith("state: done") or texts.append(tools.text("run_cell")), 120)
    return "".join(texts)


def test_a_long_cell_can_be_awaited_or_interrupted(handler):
    handler.user_settings("[mcp]\nmax_wait = '200ms'")
    with over_stdio(handler) as tools:
        assert "A call waits 0.2 seconds" in tools.list()["run_cell"].description
        text = until_done(tools, code="import time\nkept = 6\ntime.sleep(1)\nkept")
        assert text.startswith("state: running") and text.endswith("value:\n6")
        assert tools.text("run_cell", code="time.sleep(200)").startswith("state: running")
        assert "the cell was interrupted" in tools.text("run_cell", interrupt=True)
        assert until_done(tools, code="kept").endswith("value:\n6")


def test_the_description_tells_the_truth_about_packages(handler, request):
    registry = Registry()
    request.addfinalizer(registry.close)
    registry.wheel("rates", "RATE = 3")
    registry.wheel("taxes", "TAX = 14")
    with over_stdio(registry.attach(handler), "--with", "rates", "--allow-install") as tools:
        description = tools.list()["run_cell"].description
        assert "Python has these packages: rates." in description and "`!pip install NAME`" in description
        until_done(tools, code="from rates import RATE")
        assert until_done(tools, code="!pip install taxes\nfrom taxes import TAX\nRATE * TAX").endswith("value:\n42")


def test_a_cell_is_on_record_or_does_not_run(handler):
    handler.env["KEY"] = secret = "hunter2-is-secret"
    with over_stdio(handler, "--secret", "KEY") as tools:
        assert tools.text("run_cell", code=f"'{secret}'", session="a").endswith("'***'")
        tools.text("run_shell", script="true")
        cell, *script = audit(handler.data)
        wanted = {
            "event": "cell",
            "session": "a",
            "language": "python",
            "code": "'***'",
            "with": [],
            "note": "over MCP",
        }
        assert wanted.items() <= cell.items() and [line["event"] for line in script] == ["saved", "ended"]
        (log,) = handler.data.glob("workspaces/*/audit.jsonl")
        log.unlink()
        log.mkdir()
        assert "cannot keep the audit record" in tools.error("run_cell", code="ran = 1", session="a")
        log.rmdir()
        assert "NameError" in tools.error("run_cell", code="ran", session="a")
