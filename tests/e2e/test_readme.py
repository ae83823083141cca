"""The docs' links and the examples. test_manual.py runs the docs' commands."""

import re

import pytest
from conftest import ROOT

SALES = ROOT / "examples/sales"
TOTALS = {"orders": 7, "total": "3921.10", "regions": {"Zürich": "2433.10", "North": "906.50", "South": "581.50"}}


def test_links_lead_to_files_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").rglob("*.md"))
    for page in [ROOT / "README.md", *pages]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in pages if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_go_excerpt_is_the_example():
    excerpt = re.search(r"```go\n(.*?)```", (ROOT / "docs/engines/subprocess.md").read_text(), re.S)[1]
    assert excerpt in (ROOT / "examples/go/main.go").read_text()


def summarise(handler, contents):
    return handler.outcome(SALES / "summarise.py", "--file", handler.write("sales.csv", contents))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace(",", ";").replace(".", ",").encode("cp1252"),
        lambda text: "Sales in March\n\n" + text.replace("unit_price", "Unit Price") + ",,,,\n",
        lambda text: text.replace("1249.00", '"1,249.00"').replace("18.50", "1.85E+01").replace("10,North", "10,NORTH"),
    ],
    ids=["excel-utf8", "excel-unicode-text", "excel-german", "title-and-empty-rows", "typed-by-hand"],
)
def test_the_sales_example_reads_what_spreadsheets_save(handler, save):
    assert summarise(handler, save((SALES / "sales.csv").read_text()))["output"] == TOTALS


def test_the_sales_example_does_not_guess_at_a_number(handler):
    error = summarise(handler, (SALES / "sales.csv").read_text().replace("1200", "1.200"))["error"]
    assert "line 8: '1.200' is ambiguous" in error["message"]
