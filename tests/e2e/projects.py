"""Lays out handlers that are folders, and names the interpreters that run them."""

from conftest import tool

NODES = ["node-oldest", "node-recent", "node-newest", "wasi"]
PYTHONS = ["python-oldest", "python-recent", "python-newest", "wasi"]


def flags_for(interpreter):
    if interpreter == "wasi":
        return ["--runtime", "wasi"]
    language = interpreter.partition("-")[0]
    return [f"--{language}", tool(interpreter, {"python": "python3", "node": "node"}[language])]


def lay_out(runner, files, folder="app"):
    for name, text in files.items():
        runner.write(f"{folder}/{name}", text)
    return runner.cwd / folder


def output(outcome):
    assert outcome["ok"], outcome
    return outcome["output"]


def failure(outcome, kind):
    assert outcome["error"] and outcome["error"]["kind"] == kind, outcome
    return outcome["error"]
