"""Sends a CSV file to `handler serve --handlers examples/spreadsheet/handlers`, and saves the workbook here.

HANDLER_TOKEN=… python3 over_http.py http://127.0.0.1:8194 sales.csv
"""

import base64
import json
import os
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def main(url: str, csv: Path) -> None:
    body = {
        "handler": "to_xlsx",
        "input": {"file": csv.name},
        "files": {csv.name: base64.b64encode(csv.read_bytes()).decode()},
    }
    headers = {"Authorization": f"Bearer {os.environ['HANDLER_TOKEN']}", "Content-Type": "application/json"}
    try:
        with urlopen(Request(f"{url}/v1/run", json.dumps(body).encode(), headers)) as response:
            outcome = json.load(response)
    except HTTPError as refusal:
        outcome = json.load(refusal)
    if outcome["error"]:
        sys.exit("\n".join(filter(None, [outcome["error"]["message"], outcome["error"]["hint"]])))
    for file in outcome["files"]:
        Path(Path(file["path"]).name).write_bytes(base64.b64decode(file["data"]))
    print(json.dumps(outcome["output"]))


if __name__ == "__main__":
    if len(sys.argv) != 3 or "HANDLER_TOKEN" not in os.environ:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
