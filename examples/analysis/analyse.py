"""Loads a CSV file of sales in one cell, asks about it in the next, and saves the chart that a third one draws.

It needs the Python client, and installs pandas and matplotlib in the sandbox:

python3 analyse.py ../sales/sales.csv chart.png
"""

import sys
from pathlib import Path

from handler_host import HandlerError, Host

LOAD = """
import os
import pandas as pd

sales = pd.read_csv(os.environ["CSV"], keep_default_na=False, dtype={"quantity": int, "unit_price": float})
sales["amount"] = sales["quantity"] * sales["unit_price"]
len(sales)
"""
ASK = """
totals = sales.groupby("region")["amount"].sum().sort_values(ascending=False)
totals.to_dict()
"""
DRAW = """
totals.plot.bar(title="Sales by region", rot=0);
"""


def main(csv: Path, chart: Path) -> None:
    # The sandbox can read this one file of yours.
    with Host(args=["--read", csv]) as host:
        session = host.session("analysis")
        rows = session.cell(LOAD, packages=["pandas", "matplotlib"], env={"CSV": str(csv)}).result()
        print(f"{rows} orders")

        for region, total in session.cell(ASK).result().items():
            print(f"{region!r}: {total:.2f}")

        drawn = session.cell(DRAW)
        drawn.result()
        chart.write_bytes(next(display.png for display in drawn.displays if display.png))
        print(f"saved {chart}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
    except HandlerError as error:
        sys.exit(str(error))
