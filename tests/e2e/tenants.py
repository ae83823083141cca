"""Starts a server with tenants, and talks to it as one of them."""

import copy

from serving import Server


def token_of(name):
    return f"token-of-{name}-0123456789abcdef"


def table(runner, name, lines="", token=None):
    path = runner.write(runner.root / "tokens" / name, (token or token_of(name)) + "\n")
    return f"[tenants.{name}]\ntoken_file = '{path}'\n{lines}\n"


def start(runner, *args, top="", **tenants):
    """Each keyword is a tenant, with the lines of its table."""
    tables = "".join(table(runner, name, lines) for name, lines in tenants.items())
    return Server(runner, *args, settings=f"{top}\n{tables}")


def seen_by(server, name, token=None):
    """The same server, to which every request goes with the tenant's token."""
    view = copy.copy(server)
    view.name, view.token = name, token or token_of(name)
    return view
