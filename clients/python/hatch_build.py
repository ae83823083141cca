"""Adds the binary that `pack` has put in `bin/` to the wheel, and tags the wheel with where that binary runs."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BinaryHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        binary = Path(self.root, "bin/handler")
        if binary.exists():
            # A hook's folder is not on the import path.
            platform_tag = runpy.run_path(f"{self.root}/platform_tag.py")["platform_tag"]
            build_data["tag"] = f"py3-none-{platform_tag(binary)}"
            build_data["pure_python"] = False
            build_data["shared_scripts"] = {str(binary): "handler"}
