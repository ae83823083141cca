"""What `cargo package` would publish. `tests/ship packages` goes on to build it."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT

CRATES = sorted(
    str(manifest.parent.relative_to(ROOT))
    for pattern in ("*", "host/*")
    for manifest in ROOT.glob(f"{pattern}/Cargo.toml")
    if "publish = false" not in manifest.read_text()
)
# The path that a source includes, or the start of one that a macro completes.
INCLUDED = re.compile(r'(?:include(?:_str|_bytes)?!\(\s*(?:concat!\(\s*)?|#\[path = )"([^"]+)"')


def cargo(folder, *args):
    env = {"CARGO_TARGET_DIR": str(ROOT / "target"), **os.environ}
    done = subprocess.run(["cargo", *args], cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("crate", CRATES)
def test_a_package_has_its_metadata_and_every_file_that_it_includes(crate):
    folder = ROOT / crate
    packages = json.loads(cargo(folder, "metadata", "--no-deps", "--format-version=1"))["packages"]
    [package] = [package for package in packages if Path(package["manifest_path"]).parent == folder]
    assert package["description"] and package["license"] == "MIT" and package["rust_version"]
    assert all(dependency["req"] != "*" for dependency in package["dependencies"])

    listed = cargo(folder, "package", "--list", "--allow-dirty").splitlines()
    assert "LICENSE" in listed and (folder / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    sources = [str(path.relative_to(folder)) for path in folder.glob("src/**/*.rs")]
    assert sources and set(sources) <= set(listed)
    for source in (Path(name) for name in listed if name.endswith(".rs")):
        for included in INCLUDED.findall((folder / source).read_text()):
            start = os.path.normpath(source.parent / included)
            assert any(name.startswith(start) for name in listed), f"{source} includes {included}"


def test_the_tests_can_reuse_the_commands_build():
    """A dependency with other features would be compiled again, with all that depends on it."""

    def crates(*selection):
        # Without a target, cargo lists a crate only once if both a build script and the workspace use it.
        listed = cargo(ROOT, "tree", "--locked", "--target=host-tuple", "--prefix=none", "--format={p} {f}", *selection)
        return {line.removesuffix(" (*)") for line in listed.splitlines()}

    assert crates("-p", "handler-cli", "--edges=no-dev") - crates("--workspace") == set()
