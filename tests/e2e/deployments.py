"""Reads the files under deploy/, and runs what they describe in bubblewrap, under the same restrictions."""

import ctypes
import errno
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import yaml
from conftest import ROOT, SYSTEM_PATH, descendants
from manual import blocks
from restrictions import ALLOW, FAIL, with_hidepid
from serving import Server

DEPLOY, PAGE = ROOT / "deploy", "docs/deploy.md"
TOKEN = "the-token-of-the-deployment"
NAMESPACES = {
    "mnt": 0x20000,
    "cgroup": 0x2000000,
    "uts": 0x4000000,
    "ipc": 0x8000000,
    "user": 0x10000000,
    "pid": 0x20000000,
    "net": 0x40000000,
}
LANDLOCK = ["landlock_create_ruleset", "landlock_add_rule", "landlock_restrict_self"]
# What Docker's and containerd's profiles withhold from a process with no capabilities, less what is obsolete.
PRIVILEGED = """
    acct add_key bpf chroot clock_settime delete_module fanotify_init finit_module fsconfig fsmount fsopen fspick
    get_mempolicy init_module io_uring_enter io_uring_register io_uring_setup kcmp kexec_load keyctl mbind migrate_pages
    mount mount_setattr move_mount move_pages open_by_handle_at open_tree perf_event_open pidfd_getfd pivot_root
    process_madvise quotactl reboot request_key set_mempolicy setdomainname sethostname setns settimeofday swapoff
    swapon syslog umount2 unshare userfaultfd vhangup
""".split()  # noqa: SIM905


class Comparison(ctypes.Structure):
    """libseccomp's `scmp_arg_cmp`."""

    _fields_ = [("index", ctypes.c_uint), ("kind", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64)]


def masked(index, mask, value):
    return Comparison(index, 7, mask, value)


def compile_filter(default, rules):
    """A seccomp program. Each rule is a system call's name, an action, and any comparisons that must hold."""
    library, context = ctypes.CDLL("libseccomp.so.2"), ctypes.c_void_p()
    library.seccomp_init.restype = ctypes.c_void_p
    context.value = library.seccomp_init(default)
    for name, action, *conditions in rules:
        number = library.seccomp_syscall_resolve_name(name.encode())
        # As systemd does, pass over the calls of other architectures.
        if number >= 0:
            array = (Comparison * len(conditions))(*conditions)
            assert library.seccomp_rule_add_array(context, action, number, len(array), array) == 0, name
    with tempfile.TemporaryFile() as file:
        assert library.seccomp_export_bpf(context, file.fileno()) == 0
        library.seccomp_release(context)
        file.seek(0)
        return file.read()


def refusing(code, names):
    return compile_filter(ALLOW, [(name, FAIL | code) for name in names])


def only_namespaces(allowed):
    """As systemd's RestrictNamespaces."""
    flags = [flag for name, flag in NAMESPACES.items() if name not in allowed]
    rules = [(name, FAIL | errno.EPERM, masked(0, flag, flag)) for name in ("clone", "unshare") for flag in flags]
    rules += [("setns", FAIL | errno.EPERM, masked(1, flag, flag)) for flag in flags]
    # These could name any namespace without the filter seeing it.
    rules += [("setns", FAIL | errno.EPERM, masked(1, 0xFFFFFFFF, 0)), ("clone3", FAIL | errno.ENOSYS)]
    return compile_filter(ALLOW, rules)


def default_profile():
    return [refusing(errno.EPERM, PRIVILEGED), only_namespaces([])]


@dataclass
class Deployment:
    command: list[str]
    env: dict[str, str]
    user: int
    writable: list[str]
    probes: list[list[str]]
    stop_seconds: int
    filters: list[bytes]
    # More flags for bwrap.
    mounts: list[str]
    is_container: bool
    umask: str = "0022"


def docker():
    """The image by itself, with the defaults of `docker run`."""
    text = re.sub(r"^\s*#.*\n", "", (DEPLOY / "Dockerfile").read_text(), flags=re.M).replace("\\\n", " ")
    last_stage = dict(line.split(" ", 1) for line in text.rpartition("\nFROM ")[2].splitlines()[1:] if line)
    return Deployment(
        command=json.loads(last_stage["ENTRYPOINT"]) + json.loads(last_stage["CMD"]),
        env=dict(pair.split("=", 1) for pair in last_stage["ENV"].split()),
        user=int(last_stage["USER"].partition(":")[0]),
        writable=["/tmp"],
        probes=[json.loads(last_stage["HEALTHCHECK"].partition(" CMD ")[2])],
        stop_seconds=10,
        filters=default_profile(),
        mounts=["--ro-bind", "/proc/sys", "/proc/sys", "--ro-bind", "/dev/null", "/proc/keys"],
        is_container=True,
    )


def docker_run():
    """The image, with the command on the page."""
    [text] = [text for _, text in blocks(PAGE) if "docker run" in text]
    words = shlex.split(text.partition("docker run")[2].replace("\\\n", " "))
    flags, deployment = defaultdict(list), docker()
    for flag, value in zip(words, words[1:], strict=False):
        flags[flag].append(value)
    assert flags["--read-only"] and flags["--cap-drop"] == ["ALL"] and flags["--security-opt"] == ["no-new-privileges"]
    deployment.env |= dict(pair.split("=") if "=" in pair else (pair, TOKEN) for pair in flags["--env"])
    deployment.writable = [mount.partition(":")[0] for mount in flags["--tmpfs"]]
    deployment.stop_seconds = int(*flags["--stop-timeout"])
    return deployment


def manifest():
    return yaml.safe_load((DEPLOY / "sidecar.yaml").read_text())


def sidecar():
    pod, deployment = manifest()["spec"]["template"]["spec"], docker()
    [container] = pod["initContainers"]
    deployment.command[1:] = container["args"]
    deployment.env |= {variable["name"]: variable.get("value", TOKEN) for variable in container["env"]}
    deployment.user = container["securityContext"]["runAsUser"]
    deployment.writable = [mount["mountPath"] for mount in container["volumeMounts"]]
    deployment.probes = [container[f"{kind}Probe"]["exec"]["command"] for kind in ("startup", "readiness", "liveness")]
    deployment.stop_seconds = pod["terminationGracePeriodSeconds"]
    return deployment


def directives():
    """The words that the unit gives to each directive."""
    found = {}
    for name, value in re.findall(r"^(\w+)=(.*)", (DEPLOY / "handler.service").read_text(), re.M):
        found.setdefault(name, []).extend(shlex.split(value))
    return found


def system_calls(names):
    """Expands systemd's groups, such as @system-service."""
    listing = subprocess.run(["systemd-analyze", "syscall-filter"], capture_output=True, text=True, check=True).stdout
    groups = dict(re.findall(r"^(@\S+)\n((?: .*\n)+)", listing, re.M))

    def expand(name):
        members = re.findall(r"^ +([@\w-]+)$", groups[name], re.M) if name.startswith("@") else None
        return {name} if members is None else set().union(*map(expand, members))

    return set().union(*map(expand, names))


def unit():
    given = directives()
    allowed = [(name, ALLOW) for name in system_calls(given["SystemCallFilter"])]
    families = set(range(64)) - {getattr(socket, name) for name in given["RestrictAddressFamilies"]}
    other_sockets = [("socket", FAIL | errno.EAFNOSUPPORT, masked(0, 0xFFFFFFFF, family)) for family in families]
    return Deployment(
        command=given["ExecStart"],
        env=dict(pair.split("=", 1) for pair in given["Environment"]),
        user=999,
        writable=["/tmp", f"/var/lib/{given['StateDirectory'][0]}", f"/var/cache/{given['CacheDirectory'][0]}"],
        probes=[given["ExecStartPost"]],
        stop_seconds=int(*given["TimeoutStopSec"]),
        filters=[
            compile_filter(ALLOW, other_sockets),
            # What RestrictSUIDSGID takes from the server.
            refusing(errno.ENOSYS, ["openat2"]),
            compile_filter(FAIL | getattr(errno, *given["SystemCallErrorNumber"]), allowed),
        ],
        mounts=["--unshare-ipc"],
        is_container=False,
        umask=given["UMask"][0],
    )


class Machine:
    """Makes a runner start any program as a deployment would. `engines` holds the WASI engines for its cache."""

    def __init__(self, runner, deployment, engines):
        self.runner, self.deployment = runner, deployment
        # The port is the one thing that a test cannot take from the files.
        self.env = {"PATH": SYSTEM_PATH, **deployment.env, "HANDLER_SERVE_LISTEN": "127.0.0.1:0"}
        flags = ["--unshare-user", "--uid", deployment.user, "--gid", deployment.user, "--die-with-parent"]
        if deployment.is_container:
            flags += ["--unshare-pid", "--as-pid-1", "--unshare-ipc", "--proc", "/proc"]
        else:
            flags += ["--bind", "/proc", "/proc"]
        for folder in filter(Path.exists, map(Path, ["/usr", "/etc", "/sys", "/bin", "/sbin", "/lib", "/lib64"])):
            flags += ["--symlink", folder.readlink(), folder] if folder.is_symlink() else ["--ro-bind", folder, folder]
        probe = runner.write("handler-probe", (DEPLOY / "handler-probe").read_bytes())
        probe.chmod(0o755)
        flags += ["--dev", "/dev", "--tmpfs", "/usr/local/bin", "--ro-bind", probe, "/usr/local/bin/handler-probe"]
        flags += ["--ro-bind", runner.binary, "/usr/local/bin/handler", "--remount-ro", "/usr/local/bin"]
        for folder in deployment.writable:
            flags += ["--bind", runner.mkdir(self.outside(folder)), folder]
        cache = deployment.env["HANDLER_CACHE_DIR"]
        flags += ["--bind" if cache in deployment.writable else "--ro-bind", engines, f"{cache}/wasi"]
        flags += [*deployment.mounts, "--remount-ro", "/", "--chdir", "/"]
        opening = f'umask {deployment.umask}; exec "$@"'
        for fd, program in enumerate(deployment.filters, 3):
            opening += f" {fd}<{runner.write(f'filter-{fd}', program)}"
            flags += ["--add-seccomp-fd", fd]
        if not deployment.is_container:
            # As ProtectProc does.
            with_hidepid(runner)
        self.prefix = [*runner.prefix, "sh", "-c", opening, "sh", "bwrap", *map(str, flags)]

    def outside(self, folder):
        """Where the tests find one of its writable folders."""
        return self.runner.cwd / f"root{folder}"

    def options(self, env=None, **options):
        return self.runner.options(dict.fromkeys(self.runner.env) | self.env | (env or {}), **options)

    def run(self, *command, **options):
        return subprocess.run([*self.prefix, *command], timeout=200, check=False, **self.options(**options))


class Deployed(Server):
    """The server on such a machine."""

    def __init__(self, machine):
        self.machine, self.log_file = machine, machine.runner.root / "server.log"
        with self.log_file.open("w") as log:
            command = [*machine.prefix, *machine.deployment.command]
            self.process = subprocess.Popen(command, **machine.options(stderr=log))
        machine.runner.started.append(self.process)
        self.address = self.wait_for_log("listening")["address"]
        state_file = machine.outside(machine.env["HANDLER_SERVE_DATA"]) / "server.json"
        self.token = machine.env.get("HANDLER_TOKEN") or json.loads(state_file.read_text())["token"]
        # The process that a runtime or systemd would signal.
        self.pid = next(pid for pid in descendants(self.process.pid) if self.status(pid)["Name"] == "handler")

    @staticmethod
    def status(pid):
        return dict(re.findall(r"^(\w+):\s*(.*)", Path(f"/proc/{pid}/status").read_text(), re.M))

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)

    def close(self):
        if self.process.poll() is None:
            self.terminate()
            self.process.wait(60)
