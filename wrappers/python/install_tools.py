"""Runs uv or pip so that none of the packages' code does. As a program, it is pip with that guard."""

from __future__ import annotations

import contextlib
import glob
import importlib.util
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

# The exit codes that the host knows.
NO_INSTALLER, NEEDS_BUILD, WRONG_HASH = 69, 70, 71
PROGRESS = ("Collecting ", "Resolved ", "Downloading ", "Installing collected")
CHATTER = ("Looking in", "Using ", "Processing ", "Obtaining ", "[notice]", "Prepared ", "Downloaded ")
# How uv says that only a build would give it a package, and how either installer says that a hash is wrong.
NO_WHEEL = re.compile(r"no usable wheels|has no wheels|building from source is disabled|marked as `--no-build`")
HASH_MISMATCH = re.compile(r"Hash mismatch for|DO NOT MATCH THE HASHES")
# Tells pip what to do at the first package that has only its source: "stop", or a folder to save that in and stop.
SOURCES = "HANDLER_PIP_SOURCES"
# The folder of a pip that uv fetched, for a Python that has none.
FETCHED_PIP = "HANDLER_PIP_FOLDER"
# How long all the questions may take whose answers only make a message better.
QUESTION_SECONDS = 30


class Pin(NamedTuple):
    name: str
    detail: str
    hashes: list[str]


class Order(NamedTuple):
    """Either requirements, which the constraints narrow, or pins that all have hashes."""

    requirements: Sequence[str] = ()
    constraints: Sequence[str] = ()
    pins: Sequence[Pin] = ()
    with_dependencies: bool = True


def step(text: str) -> None:
    print("handler-step", text, flush=True)


def fail(reason: str, code: int = 1) -> NoReturn:
    print(reason, flush=True)
    sys.exit(code)


def normalize(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def find_pip() -> list[str] | None:
    """What to add to the search path to import pip. An environment without it may still have Python's own copy."""
    if importlib.util.find_spec("pip"):
        return []
    if FETCHED_PIP in os.environ:
        return [os.environ[FETCHED_PIP]]
    return glob.glob(os.path.join(glob.escape(sysconfig.get_path("stdlib")), "ensurepip/_bundled/pip-*.whl")) or None


def is_harmless(program: Any, arguments: Any) -> bool:
    """pip asks `keyring` for passwords, and runs musl's loader with no arguments to learn its version."""
    path = os.fsdecode(program)
    is_loader = re.fullmatch(r"/lib/ld-musl-\w+\.so\.1", path) and len(arguments) == 1
    return bool(is_loader) or os.path.basename(path) == "keyring"


def use_markers_of(version: str) -> None:
    """pip's --python-version chooses wheels, but it still evaluates markers for the Python that it runs on."""
    markers: Any = importlib.import_module("pip._vendor.packaging.markers")
    full = dict.fromkeys(("python_full_version", "implementation_version"), f"{version}.0")
    environment = {**markers.default_environment(), **full, "python_version": version}
    markers.default_environment = environment.copy


def stop_at_sources(folder: str) -> None:
    """pip has checked the archive's hash by the time it would unpack it. Should this miss, it still can run nothing."""
    prepare: Any = importlib.import_module("pip._internal.operations.prepare")
    prepare_requirement, wanted = prepare.RequirementPreparer.prepare_linked_requirement, []

    def note(self: Any, requirement: Any, *rest: Any, **options: Any) -> Any:
        if not requirement.link.is_wheel and requirement.original_link:
            fail(
                f"a package needs {requirement.name} from a URL or a path, and only a registry's packages are accepted"
            )
        if not requirement.link.is_wheel and folder == "stop":
            print(requirement.link.filename, flush=True)
            os._exit(NEEDS_BUILD)
        wanted.append(requirement)
        return prepare_requirement(self, requirement, *rest, **options)

    def save(archive: str, *_: Any, **__: Any) -> None:
        name = normalize(wanted[-1].name)
        os.makedirs(os.path.join(folder, name))
        shutil.copyfile(archive, os.path.join(folder, name, os.path.basename(archive)))
        os._exit(NEEDS_BUILD)

    prepare.RequirementPreparer.prepare_linked_requirement, prepare.unpack_file = note, save
    # A wheel that the user's own pip once built would hide that the package has none.
    cache: Any = importlib.import_module("pip._internal.cache")
    cache.WheelCache.get_cache_entry = lambda *_, **__: None


def run_pip(arguments: list[str]) -> None:
    """pip builds a dependency that a wheel names by URL even under --only-binary, so it may start no program."""

    def refuse_programs(event: str, details: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen" and not is_harmless(*details[:2]):
            raise PermissionError("a dependency would have to be built, and that runs its code")

    sys.addaudithook(refuse_programs)
    sys.path += find_pip() or []
    if "--python-version" in arguments:
        use_markers_of(arguments[arguments.index("--python-version") + 1])
    if SOURCES in os.environ:
        stop_at_sources(os.environ[SOURCES])
    if arguments[0] == "list":
        # It must ask the same registry as an install does, which the settings may name for that command alone.
        command = importlib.import_module("pip._internal.commands").create_command("list")
        command.parser.name = "install"
        sys.exit(command.main(arguments[1:]))
    sys.argv = ["pip", *arguments]
    runpy.run_module("pip", run_name="__main__", alter_sys=True)


def names_a_registry(prefix: str, files: list[str]) -> bool:
    # Not `index-strategy`, nor the password of an index that some project names.
    setting = re.compile(r"\W*((default|extra)[-_])?(index([-_]url)?|no[-_]index|find[-_]links)\W*", re.IGNORECASE)
    variables = (name.removeprefix(prefix) for name, value in os.environ.items() if name.startswith(prefix) and value)
    if any(map(setting.fullmatch, variables)):
        return True
    for path in [*files, os.environ.get(prefix + "CONFIG_FILE", "")]:
        with contextlib.suppress(OSError), open(os.path.expanduser(path), errors="replace") as file:
            if any(setting.fullmatch(re.split("[#;=:]", line)[0].replace("pip.", "")) for line in file):
                return True
    return False


def know_the_registry() -> tuple[bool, bool]:
    """Whether pip's settings name one, and whether uv's do. Neither reads the other's."""
    roots = ["/etc", *(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    roots.append(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    for_pip = [f"{root}/pip.conf" for root in ("/etc", "~/.pip", sys.prefix, *(f"{root}/pip" for root in roots))]
    return names_a_registry("PIP_", for_pip), names_a_registry("UV_", [f"{root}/uv/uv.toml" for root in roots])


def can_make(path: str) -> bool:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.access(path, os.W_OK)


class Installer:
    """`work` is a folder for its own files. `other_python` is the version to install for, if that is not this one."""

    name: str

    def __init__(self, work: str, other_python: str | None) -> None:
        self.work = work
        self._target = ["--python-version", other_python] if other_python else []
        self._deadline: float | None = None

    def command(self, verb: str) -> list[str]:
        raise NotImplementedError

    def wheels_only(self) -> list[str]:
        raise NotImplementedError

    def needs_build(self, order: Order) -> str | None:
        """What it says of an order that wheels alone cannot fill, if that leads to a package with only its source."""
        raise NotImplementedError

    def new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self.work)

    def arguments(self, order: Order, folder: str) -> list[str]:
        def listed(option: str, lines: Sequence[str]) -> list[str]:
            if not lines:
                return []
            path = os.path.join(self.new_folder(), "requirements.txt")
            with open(path, "w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines)
            return [option, path]

        pins = [" --hash=".join([name + detail, *hashes]) for name, detail, hashes in order.pins]
        options = ["--require-hashes"] * bool(pins) + ["--no-deps"] * (not order.with_dependencies)
        files = [*listed("--requirement", pins), *listed("--constraint", order.constraints)]
        return ["--target", folder, *options, *files, "--", *order.requirements]

    def run(self, arguments: list[str], env: dict[str, str] | None = None) -> tuple[int, str]:
        """Gives the exit code, and all that it said but for its progress."""
        said = []
        with subprocess.Popen(
            [*self.command("install"), *arguments],
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as installer:
            for line in installer.stdout or ():
                if line.startswith(PROGRESS):
                    step(line.partition(" (from ")[0].strip())
                elif not line.lstrip().startswith(CHATTER + PROGRESS):
                    said.append(line)
        return installer.returncode, "".join(said).replace(self.work, "…")

    def install(self, order: Order, folder: str) -> None:
        code, said = self.run([*self.wheels_only(), *self._target, *self.arguments(order, folder)])
        if code:
            if HASH_MISMATCH.search(said):
                fail(said, WRONG_HASH)
            fail(said, 1 if self.needs_build(order) is None else NEEDS_BUILD)

    def ask(self, command: list[str], env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
        """A question that takes too long fails."""
        self._deadline = self._deadline or time.monotonic() + QUESTION_SECONDS
        try:
            left, env = max(self._deadline - time.monotonic(), 0), {**os.environ, **(env or {})}
            return subprocess.run(command, env=env, capture_output=True, errors="replace", timeout=left, check=False)
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(command, 1, "", "")

    def newest(self, folder: str) -> dict[str, str]:
        """The newest version in the registry of each installed package that has a newer one."""
        place = ["--target" if self.name == "uv" else "--path", folder]
        try:
            listed = json.loads(self.ask([*self.command("list"), *place, "--outdated", "--format=json"]).stdout)
            return {normalize(each["name"]): each["latest_version"] for each in listed}
        except (ValueError, KeyError):
            return {}


class Uv(Installer):
    name = "uv"

    def command(self, verb: str) -> list[str]:
        options = ["--no-python-downloads", "--color=never", "--no-progress"]
        # uv fails where it cannot keep its downloads, as with a container's read-only home.
        downloads = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "uv")
        if not can_make(os.path.abspath(os.environ.get("UV_CACHE_DIR") or downloads)):
            options.append("--no-cache")
        options += ["--no-build", "--link-mode=copy"] * (verb == "install")
        return [shutil.which("uv") or "uv", "pip", verb, "--python", sys.executable, *options]

    def wheels_only(self) -> list[str]:
        return []  # it never runs without --no-build

    def needs_build(self, order: Order) -> str | None:
        trial = self.ask(
            [*self.command("install"), "--dry-run", *self._target, *self.arguments(order, self.new_folder())]
        )
        said = " ".join(trial.stderr.split())
        return said if trial.returncode and NO_WHEEL.search(said) else None


class Pip(Installer):
    name = "pip"

    def __init__(self, work: str, other_python: str | None) -> None:
        super().__init__(work, other_python)
        os.environ.update(PIP_REQUIRE_VIRTUALENV="0", PIP_ROOT_USER_ACTION="ignore", NO_COLOR="1")

    def command(self, verb: str) -> list[str]:
        options = ["--no-input", "--disable-pip-version-check"]
        if verb == "install":
            options += ["--no-compile", "--no-user", "--progress-bar=off"]
            options += ["--no-warn-conflicts", "--no-warn-script-location"]
        return [sys.executable, "-u", __file__, verb, *options]

    def wheels_only(self) -> list[str]:
        return ["--only-binary=:all:"]

    def needs_build(self, order: Order) -> str | None:
        command = [*self.command("install"), *self.arguments(order, self.new_folder())]
        trial = self.ask(command, {SOURCES: "stop"})
        return trial.stdout if trial.returncode == NEEDS_BUILD else None


def choose_installer(work: str, other_python: str | None) -> Installer:
    """uv would fetch a stranger's package of the same name, if only pip knows the registry."""
    has_uv = shutil.which("uv") is not None
    if has_uv and know_the_registry() != (True, False):
        return Uv(work, other_python)
    if find_pip() is None:
        why = "the settings name a registry for pip but none for uv" if has_uv else "there is no uv on PATH"
        fail(f"{sys.executable} has no pip, and {why}", NO_INSTALLER)
    return Pip(work, other_python)


if __name__ == "__main__":
    run_pip(sys.argv[1:])
