"""The handler behind Dify's list of dependencies."""

from importlib.metadata import distributions


def handler(_input: object) -> dict[str, list[dict[str, str]]]:
    found = {(package.metadata["Name"], package.version) for package in distributions() if package.metadata["Name"]}
    return {"dependencies": [{"name": name, "version": version} for name, version in sorted(found)]}
