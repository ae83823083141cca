"""The ways in which a call can be confined, for tests that must hold under each."""

import json
import textwrap
from dataclasses import dataclass

import pytest

ATTEMPT = """
import ctypes, errno, os, signal, socket, subprocess, sys, time
libc = ctypes.CDLL(None, use_errno=True)
def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "failed")
def attempt(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode.get(error.errno, "failed")
    return "ok"
"""


@dataclass
class Sandbox:
    """One layer or both, for one user, with a process that is either started for the call or forked warm."""

    handler: object
    mode: str
    abi: int | None
    warm: bool

    @property
    def has_namespaces(self):
        return self.mode in ("auto", "namespaces")

    @property
    def runs_unconfined_controls(self):
        """Such a control is the same call whatever the layer, so the cases of one layer run it for all."""
        return self.mode == "auto"

    def arguments(self, source, *flags):
        mode = [] if "--sandbox" in flags else ["--sandbox", self.mode]
        return ["run", "--json", "--lang", "python", "-e", source, *mode, *(["--lines"] * self.warm), *flags]

    def env(self, more=None):
        return {"HANDLER_LANDLOCK_ABI": self.abi, "HANDLER_SPARES": 1, **(more or {})}

    def outcome(self, source, *flags, given=None, env=None):
        done = self.handler(*self.arguments(source, *flags), input=json.dumps(given) + "\n", env=self.env(env))
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def output(self, source, *flags, **options):
        outcome = self.outcome(source, *flags, **options)
        assert outcome["ok"], outcome
        return outcome["output"]

    def attempts(self, actions, *flags, given=None, before=""):
        """Tries each Python expression in one call. Gives "ok" or the errno's name for each."""
        tries = ", ".join(f"attempt(lambda: {action})" for action in actions)
        body = textwrap.indent(textwrap.dedent(before), "    ")
        source = f"{ATTEMPT}def handler(input):\n{body}\n    return [{tries}]"
        return dict(zip(actions, self.output(source, *flags, given=given), strict=True))

    def assert_guarded(self, actions, *control, flags=(), **options):
        """Every action fails, and succeeds once the `control` flags are added."""
        assert [action for action, said in self.attempts(actions, *flags, **options).items() if said == "ok"] == []
        assert self.attempts(actions, *flags, *control, **options) == dict.fromkeys(actions, "ok")

    def assert_never_allowed(self, actions, flags=(), **options):
        """As `assert_guarded`, for actions that only `--sandbox off` allows."""
        if self.runs_unconfined_controls:
            self.assert_guarded(actions, "--sandbox", "off", flags=flags, **options)
        else:
            assert [action for action, said in self.attempts(actions, *flags, **options).items() if said == "ok"] == []


def fixture_over(layers):
    cases = [(user, *layer, warm) for user in ("root", "user") for layer in layers for warm in (False, True)]
    ids = [f"{user}-{mode}{abi or ''}-{'warm' if warm else 'cold'}" for user, mode, abi, warm in cases]

    @pytest.fixture(params=cases, ids=ids)
    def sandbox(request, make_handler):
        user, mode, abi, warm = request.param
        return Sandbox(make_handler(user), mode, abi, warm)

    return sandbox


BOTH, NAMESPACES, LANDLOCK, OFF = ("auto", None), ("namespaces", None), ("landlock", None), ("off", None)
# Linux 5.13: no rule for truncation, signals or sockets.
OLDEST_LANDLOCK = ("landlock", 1)
