"""Well-known packages from the registries that this machine is set up for. The shared cache keeps them between runs."""

import base64
import io
import json
import subprocess
import sys
import zipfile

import pytest
from conftest import LAYERS, ROOT, wait_until
from registry import machines_own_registries
from serving import Server
from test_packages import block, failure

pytestmark = pytest.mark.timeout(900)
EXAMPLE = ROOT / "examples/spreadsheet"
PANDAS = ["pandas>=2", "openpyxl>=3.1"]

WITH_PANDAS = """
import io, numpy, pandas
def handler(input):
    table, file = pandas.DataFrame({"key": list("aab"), "n": numpy.arange(3)}), io.BytesIO()
    table.groupby("key", as_index=False).sum().to_excel(file, index=False)
    return [pandas.read_excel(file), round(numpy.linalg.det(numpy.eye(200) @ numpy.eye(200)))]
"""
WITH_OTHERS = """
import io, pydantic, requests
from PIL import Image
class Order(pydantic.BaseModel):
    count: int
def handler(input):
    file = io.BytesIO()
    Image.new("RGB", (8, 4)).rotate(90, expand=True).save(file, "PNG")
    request = requests.Request("GET", "http://localhost", params={"a": 1}).prepare()
    return [Order(count="3"), Image.open(file).size, request.url]
"""
WITH_NPM = """[
  _.chunk([1, 2, 3], 2), z.object({n: z.coerce.number()}).parse({n: '4'}), axios.getUri({url: '/a', params: {b: 1}})
]"""


@pytest.fixture
def handler(make_handler):
    runner = make_handler()
    runner.env |= machines_own_registries()
    return runner


@pytest.mark.parametrize("layer", LAYERS)
def test_python_packages_work_with_default_limits(handler, layer):
    outcome = handler.python(block(*PANDAS) + WITH_PANDAS, "--sandbox", layer, timeout=800)
    assert outcome["output"] == [[{"key": "a", "n": 1}, {"key": "b", "n": 2}], 1], outcome
    outcome = handler.python(block("pydantic", "requests", "Pillow") + WITH_OTHERS, "--sandbox", layer, timeout=800)
    assert outcome["output"] == [{"count": 3}, [4, 8], "http://localhost/?a=1"], outcome


@pytest.mark.parametrize("layer", LAYERS)
def test_npm_packages_work_with_default_limits(handler, layer):
    for imports in (
        "const _ = require('lodash'), { z } = require('zod'), axios = require('axios');",
        "import _ from 'lodash'; import { z } from 'zod'; import axios from 'axios';",
    ):
        source = block("lodash", "zod", "axios", sign="//") + f"{imports}\nconst handler = () => {WITH_NPM}"
        outcome = handler.node(source, "--sandbox", layer, timeout=800)
        assert outcome["output"] == [[[1, 2], [3]], {"n": 4}, "/a?b=1"], outcome


@pytest.mark.parametrize("layer", ["landlock", "namespaces"])
def test_forks_of_a_parent_with_pandas_work_and_draw_their_own_numbers(handler, layer):
    server = Server(handler, "--allow-install", "--sandbox", layer)
    source = "import sys\nwarm = 'pandas' in sys.modules\nimport numpy.random as np, random\n"
    source += "def handler(input): return warm and [np.random(), np.default_rng().random(), random.random()]"
    wait_until(lambda: server.run(source, packages=PANDAS)["output"], 120)
    assert len({number for _ in range(10) for number in server.run(source, packages=PANDAS)["output"]}) == 30
    assert server.run(WITH_PANDAS, packages=PANDAS)["output"][1] == 1


def test_wasi_runs_pure_packages_and_refuses_native_ones(handler):
    source = "import jinja2, yaml\nfrom dateutil.parser import parse\n"
    source += "template = jinja2.Template('{{ a|e }} {{ b.year }}')\n"
    source += "def handler(input): return template.render(yaml.safe_load('a: <'), b=parse('1 May 2020'))"
    outcome = handler.python(block("jinja2", "pyyaml", "python-dateutil") + source, "--runtime", "wasi", timeout=800)
    assert outcome["output"] == "&lt; 2020", outcome
    error = failure(handler.python("import orjson", "--with", "orjson", "--runtime", "wasi", timeout=800), "dependency")
    assert "orjson needs native code" in error["message"]


def rows_of(workbook):
    with zipfile.ZipFile(workbook) as archive:
        return archive.read("xl/worksheets/sheet1.xml").decode() + "".join(
            archive.read(name).decode() for name in archive.namelist() if "sharedStrings" in name
        )


def test_the_spreadsheet_example(handler):
    script, sales = EXAMPLE / "handlers/to_xlsx.py", ROOT / "examples/sales/sales.csv"
    assert handler.outcome(script, "--file", sales, "--out", "out", timeout=800)["output"]["rows"] == 7
    assert rows_of(handler.cwd / "out/sales.xlsx").count("<row ") == 8

    server = Server(handler, "--handlers", EXAMPLE / "handlers")
    csv = handler.write("odd.csv", "code;note;n\r\n007;=1+1;2.5\r\n010;NA;\r\n".encode("utf-16"))
    command = [sys.executable, EXAMPLE / "over_http.py", server.url, csv]
    done = subprocess.run(command, check=False, **handler.options(env={"HANDLER_TOKEN": server.token, "no_proxy": "*"}))
    assert json.loads(done.stdout or "null") == {"file": "odd.xlsx", "rows": 2, "columns": ["code", "note", "n"]}, done
    rows = rows_of(handler.cwd / "odd.xlsx")
    assert all(text in rows for text in (">007<", ">=1+1<", ">NA<", "<v>2.5</v>")) and "<f>" not in rows

    def convert(text):
        body = {"handler": "to_xlsx", "files": {"a.csv": base64.b64encode(text.encode()).decode()}}
        return server.request("POST", "/v1/run", body).json

    outcome = convert("sep=;\nn;n\n1.200;2.5;\n")
    rows = rows_of(io.BytesIO(base64.b64decode(outcome["files"][0]["data"])))
    assert outcome["output"]["columns"] == ["n", "n"] and ">1.200<" in rows and "<v>2.5</v>" in rows
    assert convert("title\n\na,b\n1,2\n")["error"]["message"] == "line 3 has 2 cells, but the header on line 1 has 1"
