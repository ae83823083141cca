"""Has tenants submit runs and make calls, while their server reloads its settings and is killed again and again.

Each run adds a line to a file in its tenant's folder. The exit code is 1 if an accepted run is lost or runs twice, if
one ends in a way that nothing explains, if anything crosses between tenants, if a secret reaches the disk, or if a
process is left.
"""

import argparse
import ctypes
import http.client
import itertools
import json
import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from holdings import tree
from sidecar import BINARY

SOURCE = """
import os, time
owners = set()
def handler(input):
    owners.add(input["owner"])
    with open(os.environ["FOLDER"] + "/marks", "a") as marks:
        marks.write(f"{input['owner']} {input['name']}\\n")
    print(input["owner"], input["name"], os.environ.get("KEY"))
    try:
        seen = os.listdir(input["neighbour"])
    except OSError:
        seen = []
    time.sleep(input["seconds"])
    return [os.environ["WHO"], sorted(owners), input["name"], os.environ.get("KEY"), seen]
"""
TENANTS = ("ash", "birch", "cedar", "elm")
# The tenants' caps add up to more than the server's, and the clients keep the queues full.
SLOTS, QUEUE, OWN_SLOTS, OWN_QUEUE, CLIENTS = 4, 24, 2, 8, 2
ACTS = {"run": 40, "run again": 15, "run with a secret": 15, "event": 15, "call": 8, "reusing call": 7}
RUN_SECONDS = (0, 0, 0.01, 0.05, 0.2)
RELOADS_FOR_EACH_KILL, SHARE_OF_ROTATIONS = 4, 0.25
PATIENCE_SECONDS = 60
PR_SET_CHILD_SUBREAPER = 36

# From when to when something happened, in seconds since 1970.
Span = tuple[float, float]


class Answer(NamedTuple):
    status: int
    body: Any
    event_id: str


@dataclass
class Tenant:
    name: str
    folder: Path
    neighbour: Path
    token: str = ""
    rotations: list[Span] = field(default_factory=list)
    # By id, the name that each accepted run marks its file with.
    accepted: dict[str, str] = field(default_factory=dict)
    with_secret: set[str] = field(default_factory=set)
    # By name, whether each plain call ran, where its answer says so.
    calls: dict[str, bool] = field(default_factory=dict)
    # These may have been stored, under an id that their client never learned.
    unanswered_events: list[str] = field(default_factory=list)

    def output(self, name: str) -> list[object]:
        return [self.name, [self.name], name, "***" if name in self.with_secret else None, []]


def wait_until(is_done: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return done


def replace(path: Path, text: str) -> None:
    """In one step, as a reload may be reading the file."""
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


class Soak:
    """One data folder, the servers that hold it in turn, and what has been seen of them."""

    process: subprocess.Popen[bytes]

    def __init__(self, binary: Path, root: Path) -> None:
        self.binary, self.root, self.token = binary.resolve(), root, secrets.token_hex(16)
        # Every secret and every tenant's token starts with this.
        self.secret = secrets.token_hex(8)
        folders = [root / name for name in TENANTS]
        self.tenants = [Tenant(folder.name, folder, folders[at - 1]) for at, folder in enumerate(folders)]
        self.faults: list[str] = []
        self.tally: list[str] = []
        self.outages: list[Span] = []
        self.ending = threading.Event()
        for folder in (*folders, root / "tokens", root / "handlers", root / "tmp"):
            folder.mkdir()
        (root / "handlers/mark.py").write_text(SOURCE)
        for tenant in self.tenants:
            (tenant.folder / "marks").touch()
            tenant.token = self.write_token(tenant)
        self.write_settings(OWN_QUEUE)

    def expect(self, holds: bool, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def write_token(self, tenant: Tenant) -> str:
        token = self.secret + secrets.token_hex(8)
        replace(self.root / "tokens" / tenant.name, token)
        return token

    def write_settings(self, own_queue: int) -> None:
        text = f"concurrency = {SLOTS}\nqueue = {QUEUE}\n[serve]\nrecord_calls = true\nallow_reuse = true\n"
        for tenant in self.tenants:
            name, folder = tenant.name, tenant.folder
            text += f"[profiles.{name}]\nwrite = ['{folder}']\nenv = {{ WHO = '{name}', FOLDER = '{folder}' }}\n"
            text += f"[tenants.{name}]\ntoken_file = '{self.root}/tokens/{name}'\nprofile = '{name}'\n"
            text += f"concurrency = {OWN_SLOTS}\nqueue = {own_queue}\n"
        replace(self.root / "settings.toml", text)

    def ask(self, token: str, method: str, path: str, body: object = None, event: bool = False) -> Answer:
        """Over a Unix socket, as another program could take a port while the server is down."""
        headers = {"Authorization": f"Bearer {token}"} | ({"X-Amz-Invocation-Type": "Event"} if event else {})
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(2 * PATIENCE_SECONDS)
            connection.sock.connect(str(self.root / "socket"))
            connection.request(method, path, None if body is None else json.dumps(body).encode(), headers)
            response = connection.getresponse()
            parsed = json.loads(response.read() or "null")
            return Answer(response.status, parsed, response.getheader("X-Amzn-RequestId", ""))

    def post(self, tenant: Tenant, path: str, body: object, event: bool = False) -> Answer | None:
        """Tries until it is neither too busy nor a token behind. Gives nothing if the server was killed meanwhile."""
        first = time.time()
        while True:
            sent = time.time()
            try:
                answer = self.ask(tenant.token, "POST", path, body, event)
            except (OSError, http.client.HTTPException) as why:
                self.expect(overlaps(self.outages, sent, time.time()), f"{tenant.name}: {path} was dropped: {why!r}")
                wait_until(lambda: not overlaps(self.outages, time.time(), time.time()))
                return None
            is_revoked = answer.status in (401, 403) and overlaps(tenant.rotations, sent, time.time())
            if not (is_revoked or answer.status == 429) or sent - first > PATIENCE_SECONDS:
                return answer
            self.tally.append("refused as revoked" if is_revoked else "refused as busy")
            time.sleep(0.1)

    def start(self) -> None:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HANDLER_", "OTEL_"))}
        env |= {"HANDLER_TOKEN": self.token, "TMPDIR": f"{self.root}/tmp", "XDG_CONFIG_HOME": f"{self.root}/config"}
        flags = ["--config=settings.toml", "--data=data", "--handlers=handlers", f"--listen=unix:{self.root}/socket"]
        with (self.root / "log").open("ab") as log:
            self.process = subprocess.Popen([self.binary, "serve", *flags], env=env, cwd=self.root, stderr=log)

        def has_store() -> bool:
            with suppress(OSError):
                answer = self.ask(self.token, "GET", "/v1/runs?state=queued")
                if answer.status == 200:
                    return True
                raise SystemExit(f"the server has no store: {answer.body}")
            return self.process.poll() is not None

        if not wait_until(has_store) or self.process.poll() is not None:
            raise SystemExit(f"the server did not start:\n{(self.root / 'log').read_text()[-4000:]}")

    def kill_and_start(self) -> None:
        self.expect(self.process.poll() is None, "the server ended by itself")
        self.outages.append((began := time.time(), float("inf")))
        self.process.kill()
        self.process.wait()
        try:
            self.look_for_secrets()
            self.start()
        finally:
            self.outages[-1] = (began, time.time())

    def reload(self, draw: random.Random) -> None:
        self.write_settings(draw.randint(OWN_QUEUE // 2, OWN_QUEUE))
        self.tally.append("reloads")
        if draw.random() >= SHARE_OF_ROTATIONS:
            self.process.send_signal(signal.SIGUSR1)
            return
        tenant = draw.choice(self.tenants)
        tenant.rotations.append((began := time.time(), float("inf")))
        old, new = tenant.token, self.write_token(tenant)
        answer = self.ask(self.token, "POST", "/v1/reload")
        self.expect(answer.body == {"tenants": len(TENANTS), "needs_restart": []}, f"a reload gave {answer}")
        self.expect(self.ask(old, "GET", "/v1/runs").status == 401, f"{tenant.name}: a revoked token still works")
        tenant.token, tenant.rotations[-1] = new, (began, time.time())
        self.tally.append("tokens rotated")

    def look_for_secrets(self) -> None:
        for path in (self.root / "log", *(self.root / "data").rglob("*")):
            self.expect(not path.is_file() or self.secret.encode() not in path.read_bytes(), f"a secret is in {path}")


def overlaps(spans: list[Span], since: float, until: float) -> bool:
    return any(began <= until and since <= ended for began, ended in spans)


def submit(soak: Soak, tenant: Tenant, act: str, name: str, body: dict[str, object]) -> None:
    """Submits until it has an answer, as a careful client would."""

    def answered(body: object) -> Answer | None:
        while not (answer := soak.post(tenant, "/v1/runs", body)) and soak.process.poll() is None:
            soak.tally.append("submitted again for want of an answer")
        return answer

    if act == "run with a secret":
        tenant.with_secret.add(name)
        body |= {"secrets": {"KEY": f"{soak.secret}-{tenant.name}"}}
    answers, expected = [answered(body)], [202]
    if act == "run again":
        answers += [answered(body), answered(body | {"input": {}})]
        expected += [202, 400]
    soak.expect([answer and answer.status for answer in answers] == expected, f"{tenant.name} {name}: {answers}")
    tenant.accepted[name] = name


def be_client(soak: Soak, tenant: Tenant, client: int, seed: int) -> None:
    draw = random.Random(f"{seed} {tenant.name} {client}")
    for number in itertools.takewhile(lambda _: not soak.ending.is_set(), itertools.count()):
        # Every tenant uses the same ids, and the same key for reuse.
        name, [act] = f"{client}-{number}", draw.choices(list(ACTS), list(ACTS.values()))
        input = {"owner": tenant.name, "name": name, "neighbour": str(tenant.neighbour)}
        body: dict[str, object] = {"id": name, "input": input | {"seconds": draw.choice(RUN_SECONDS)}}
        body |= draw.choice([{"handler": "mark"}, {"language": "python", "source": SOURCE}])
        body["labels"] = {"owner": tenant.name}
        soak.tally.append(act)
        if act.startswith("run"):
            submit(soak, tenant, act, name, body)
        elif act == "event":
            if answer := soak.post(tenant, "/2015-03-31/functions/mark/invocations", body["input"], event=True):
                soak.expect(answer.status == 202, f"{tenant.name} {name}: {answer}")
                tenant.accepted[answer.event_id] = name
            else:
                tenant.unanswered_events.append(name)
        elif answer := soak.post(tenant, "/v1/run", body | {"reuse": "soak" if act == "reusing call" else None}):
            tenant.calls[name] = answer.body.get("output") == tenant.output(name)
            soak.expect(tenant.calls[name], f"{tenant.name} {name}: {answer}")


def history(soak: Soak, token: str, state: str = "all") -> list[Any]:
    records, cursor = [], ""
    while True:
        page = soak.ask(token, "GET", f"/v1/runs?state={state}&limit=1000{cursor}").body
        records += page["runs"]
        if not page["next"]:
            return records
        cursor = f"&cursor={page['next']}"


def ending_of(soak: Soak, tenant: Tenant, name: str, run: Any, marks: int) -> str | None:
    """How a run ended, or nothing if that is not a way that the manual allows."""
    if run.get("state") != "done":
        return None
    outcome, error = run["outcome"], run["outcome"]["error"]
    if not error:
        log = f"{tenant.name} {name} {'***' if name in tenant.with_secret else None}\n"
        return "succeeded" if (marks, outcome["output"], outcome["stdout"]) == (1, tenant.output(name), log) else None
    since, until = (datetime.fromisoformat(run[key]).timestamp() for key in ("created_at", "ended_at"))
    # A record's times are cut to the millisecond.
    until += 0.001
    if error["kind"] == "denied" and overlaps(tenant.rotations, since, until):
        return None if marks or outcome["started"] else "revoked while queued"
    is_interrupted = (error["kind"], error["type"], error["retryable"]) == ("unavailable", "Interrupted", True)
    if not is_interrupted or not overlaps(soak.outages, since, until):
        return None
    if outcome["started"]:
        return "cut off"
    return "lost its secret" if name in tenant.with_secret and not marks else None


def check(soak: Soak, tenant: Tenant, everyone: list[Any]) -> Counter[str]:
    """Holds a tenant's history and folder against what its clients were told. Counts how its runs ended."""
    who, endings = tenant.name, Counter[str]()
    lines = [line.split() for line in (tenant.folder / "marks").read_text().splitlines()]
    marks = Counter(name for _, name in lines)
    soak.expect(all(owner == who for owner, _ in lines), f"{who}: another tenant wrote to its file")
    soak.expect(os.listdir(tenant.folder) == ["marks"], f"{who}: its folder holds other files")
    soak.faults += [f"{who} {name}: ran {count} times" for name, count in marks.items() if count > 1]
    soak.faults += [f"{who} {name}: left no mark" for name, ran in tenant.calls.items() if ran and not marks[name]]

    records = history(soak, tenant.token)
    soak.expect(records == [it for it in everyone if it["tenant"] == who], f"{who}: the operator sees other records")
    soak.faults += [f"{who}: sees {it}" for it in records if it["labels"].get("owner", who) != who]
    stored = Counter(record["id"] for record in records if record["submitted"])
    soak.faults += [f"{who} {id}: is stored {stored[id]} times" for id in tenant.accepted if stored[id] != 1]
    unknown = [it for it in records if it["submitted"] and it["id"] not in tenant.accepted]
    are_events = len(unknown) <= len(tenant.unanswered_events) and all(it["api"] == "lambda" for it in unknown)
    soak.expect(are_events, f"{who}: has runs that it never submitted: {unknown}")

    for id, name in tenant.accepted.items():
        run = soak.ask(tenant.token, "GET", f"/v1/runs/{id}").body
        ending = ending_of(soak, tenant, name, run, marks[name])
        soak.expect(bool(ending), f"{who} {name}: ran {marks[name]} times, and is {run}")
        endings[ending or "wrong"] += 1
    soak.expect(endings["succeeded"] > 0, f"{who}: no run succeeded")
    for other in soak.tenants:
        for id in [id for id in other.accepted.keys() - stored.keys() if id != other.accepted[id]][:20]:
            soak.expect(soak.ask(tenant.token, "GET", f"/v1/runs/{id}").status == 404, f"{who}: sees the event {id}")
    return endings


def processes_left() -> list[int]:
    """Reaps the orphans of the killed servers, and gives those that live on."""

    def are_gone() -> bool:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return True
        return False

    return [] if wait_until(are_gone) else tree(os.getpid())[1:]


def disturb(soak: Soak, kills: int, seconds: float, seed: int) -> None:
    draw, pause = random.Random(seed), seconds / (kills + 1) / (RELOADS_FOR_EACH_KILL + 1)
    for kills_left in reversed(range(kills + 1)):
        for _ in range(RELOADS_FOR_EACH_KILL):
            time.sleep(draw.uniform(0, 2 * pause))
            soak.reload(draw)
        time.sleep(draw.uniform(0, 2 * pause))
        if kills_left:
            soak.kill_and_start()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=BINARY)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=60, help="how long the servers serve, all together")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    # What a killed server leaves behind then becomes a child of this process.
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise SystemExit("cannot adopt orphaned processes")

    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        soak = Soak(args.binary, Path(root))
        try:
            soak.start()
            with ThreadPoolExecutor(len(TENANTS) * CLIENTS) as pool:
                places = itertools.product(soak.tenants, range(CLIENTS))
                clients = [pool.submit(be_client, soak, tenant, client, args.seed) for tenant, client in places]
                try:
                    disturb(soak, args.kills, args.seconds, args.seed)
                finally:
                    soak.ending.set()
            for client in clients:
                client.result()
            is_idle = wait_until(lambda: not any(history(soak, soak.token, state) for state in ("queued", "running")))
            soak.expect(is_idle, "some runs never ended")
            # The records of plain calls reach the store a moment after their answers.
            time.sleep(1)
            everyone = history(soak, soak.token)
            soak.expect(all(record["tenant"] in TENANTS for record in everyone), "a record has no tenant")
            endings = sum((check(soak, tenant, everyone) for tenant in soak.tenants), Counter[str]())
        finally:
            soak.process.terminate()
            soak.expect(soak.process.wait() == 0, "the last server did not stop cleanly")
        soak.look_for_secrets()
        soak.expect("cannot reload" not in Path(root, "log").read_text(), "a reload was refused")
        left = processes_left()

    tally = Counter(soak.tally)
    print(f"{len(TENANTS)} tenants and {len(soak.outages)} kills in {time.monotonic() - started:.0f} s")
    print("sent:", {act: tally.pop(act, 0) for act in ACTS})
    print("meanwhile:", dict(sorted(tally.items())))
    print(f"{endings.total()} accepted runs:", dict(endings.most_common()))
    print(f"{len(left)} processes left", *left)
    print(f"{len(soak.faults)} faults", *soak.faults[:10], sep="\n")
    return int(bool(soak.faults or left))


if __name__ == "__main__":
    sys.exit(main())
