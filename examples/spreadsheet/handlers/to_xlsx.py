# /// script
# dependencies = ["pandas>=2", "openpyxl>=3.1"]
# ///
"""Turns a CSV file into a workbook, with a sheet of its rows and a sheet of statistics."""

import io
from pathlib import Path

import pandas as pd  # type: ignore[import-untyped]


def find_csv(options: dict[str, str]) -> Path:
    found = [Path(options["file"])] if "file" in options else sorted(Path().glob("*.csv"))
    if len(found) != 1:
        raise ValueError('hand in one .csv file, or name it in the input as {"file": NAME}')
    return found[0]


def read_table(path: Path) -> pd.DataFrame:
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    separator = max(",;\t", key=text.partition("\n")[0].count)
    # Only an empty cell is missing: "NA" may be a country.
    table = pd.read_csv(io.StringIO(text), sep=separator, dtype=str, keep_default_na=False, na_values=[""])
    for name in table.columns:
        # A code such as 007, or a number longer than a spreadsheet holds exactly, stays text.
        if table[name].dropna().str.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?").all():
            table[name] = pd.to_numeric(table[name])
    return table


def handler(options: dict[str, str]) -> dict[str, object]:
    source = find_csv(options)
    table, target = read_table(source), source.with_suffix(".xlsx").name
    with pd.ExcelWriter(target, engine="openpyxl") as workbook:
        table.to_excel(workbook, sheet_name="Rows", index=False, freeze_panes=(1, 0))
        table.describe().to_excel(workbook, sheet_name="Statistics")
        # Text that starts with "=" would otherwise become a formula.
        for cell in (cell for sheet in workbook.book for row in sheet.iter_rows() for cell in row):
            if cell.data_type == "f":
                cell.data_type = "s"
    return {"file": target, "rows": len(table), "columns": list(table.columns)}
