# /// script
# dependencies = ["pandas>=2", "openpyxl>=3.1"]
# ///
"""Turns a CSV file into a workbook, with a sheet of its rows and a sheet of statistics."""

import csv
import io
import re
from pathlib import Path

import pandas as pd  # type: ignore[import-untyped]


def find_csv(options: dict[str, str]) -> Path:
    found = [Path(options["file"])] if "file" in options else sorted(Path().glob("*.csv"))
    if len(found) != 1:
        raise ValueError('hand in one .csv file, or name it in the input as {"file": NAME}')
    return found[0]


def read_table(path: Path) -> pd.DataFrame:
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is neither UTF-8 nor UTF-16; save it as CSV UTF-8") from None
    # Excel's line that names the separator.
    text = re.sub(r"\Asep=.", "", text)
    separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, row) for row in reader if any(row)]
    if len(rows) < 2:
        raise ValueError(f"{path.name} needs a header and at least one row")
    header = rows[0][1]
    while not header[-1]:
        header.pop()
    # pandas would take such a row's first cells for an index, and they would be lost.
    for line, row in rows:
        if any(row[len(header) :]):
            raise ValueError(f"line {line} has {len(row)} cells, but the header on line {rows[0][0]} has {len(header)}")
    # Only an empty cell is missing: "NA" may be a country.
    table = pd.DataFrame([[cell or None for cell in row] for _, row in rows[1:]]).reindex(columns=range(len(header)))
    # A code such as 007, or a number longer than a spreadsheet holds exactly, stays text. So does 1.200 between
    # semicolons, where it may mean 1200.
    number = r"(?!.{17})-?(0|[1-9][0-9]{0,14})" + (r"(?!\.[0-9]{3}$)" if separator == ";" else "") + r"(\.[0-9]+)?"
    for index in table.columns:
        if all(re.fullmatch(number, cell) for cell in table[index].dropna()):
            table[index] = pd.to_numeric(table[index])
    return table.set_axis(header, axis="columns")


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
