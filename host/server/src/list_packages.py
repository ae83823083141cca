"""The handler behind Dify's list of dependencies."""

from importlib.metadata import distributions


def handler(_input: object) -> dict[str, list[dict[str, str]]]:
    # Of two with one name, an import finds the first.
    found = {package.metadata["Name"]: package.version for package in reversed(list(distributions()))}
    return {
        "dependencies": [{"name": name, "version": version} for name, version in sorted(filter(all, found.items()))]
    }
