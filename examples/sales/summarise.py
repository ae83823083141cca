"""Sums a sales CSV by region, writes report.md, and returns the totals."""

import codecs
import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

COLUMNS = ("region", "quantity", "unit_price")


def handler(input: dict[str, str]) -> dict[str, object]:
    revenue: dict[str, Decimal] = defaultdict(Decimal)
    spellings: dict[str, str] = {}
    orders = 0
    for line, (region, quantity, price) in read_rows(Path(input.get("csv", "sales.csv"))):
        if not region:
            raise ValueError(f"line {line} has no region")
        region = spellings.setdefault(region.casefold().rstrip("."), region)
        revenue[region] += number(quantity, line) * number(price, line)
        orders += 1
    regions = {name: round(amount, 2) for name, amount in sorted(revenue.items(), key=lambda item: -item[1])}
    table = "".join(f"| {name} | {amount:,} |\n" for name, amount in regions.items())
    Path("report.md").write_text(f"# Sales\n\n| Region | Revenue |\n|---|---:|\n{table}", encoding="utf-8")
    return {"orders": orders, "total": round(sum(revenue.values(), Decimal()), 2), "regions": regions}


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Gives each order's line and COLUMNS, from a file as a spreadsheet may have saved it."""
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252")
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows = ([unicodedata.normalize("NFKC", cell).strip() for cell in row] for row in reader)
        names = ([re.sub(r"[ -]", "_", cell.lower()) for cell in row] for row in rows)
        header = next((row for row in names if set(COLUMNS) <= set(row)), None)
        if header:
            break
    else:
        raise ValueError(f"{path} has no header row with {', '.join(COLUMNS)}")
    for row in filter(any, rows):
        if len(row) <= max(map(header.index, COLUMNS)) or any(row[len(header) :]):
            raise ValueError(f"line {reader.line_num} has {len(row)} fields, and the header has {len(header)}")
        yield reader.line_num, [row[header.index(name)] for name in COLUMNS]


def number(text: str, line: int) -> Decimal:
    """Takes a decimal point or comma, but never guesses whether 1,200 or 1.200 is above a thousand."""
    plain = text.replace("\N{MINUS SIGN}", "-").replace(" ", "")
    if "," in plain and "." in plain:
        plain = plain.replace(min(",.", key=plain.index), "")
    elif re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", plain):
        raise ValueError(f"line {line}: {text!r} is ambiguous; write it with no thousands mark, or with more decimals")
    if not re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", plain):
        raise ValueError(f"line {line}: write {text!r} as a plain number, such as 1200 or 18.50")
    return Decimal(plain.replace(",", "."))
