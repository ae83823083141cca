"""The outbound proxy, against a tinyproxy on loopback. Every connection is to a server that the test started.

Only the proxy knows the names beneath `.test`, as on a network with no outside DNS. Nobody sends a query for them.
"""

import base64
import contextlib
import json
import re
import socket
import subprocess
import threading

import pytest
from conftest import LAYERS, tool, wait_until
from registry import Registry
from serving import Server
from test_network import GET, LARGE, NODE_CLIENTS, Site

PASSWORD = "open-sesame"
LOGIN = "ada:open%2Dsesame"
TOKEN = base64.b64encode(f"ada:{PASSWORD}".encode()).decode()
NO_QUERIES = {"RES_OPTIONS": "attempts:0"}
PYTHON_CLIENTS = """
import asyncio, urllib.parse, urllib.request
async def with_asyncio(url):
    url = urllib.parse.urlsplit(url)
    reader, writer = await asyncio.open_connection(url.hostname, url.port, ssl=url.scheme == "https")
    writer.write(f"GET {url.path} HTTP/1.1\\r\\n\\r\\n".encode())
    head = await reader.readuntil(b"\\r\\n\\r\\n")
    return await reader.readexactly(int(head.split()[-1]))
def handler(urls):
    return {
        "urllib": [len(urllib.request.urlopen(url).read()) for url in urls],
        "asyncio": [len(asyncio.run(with_asyncio(url))) for url in urls],
    }
"""
TRY = """
import urllib.request
def attempt(url):
    try:
        return urllib.request.urlopen(url).read().decode()
    except OSError:
        return None
def handler(urls): return [attempt(url) for url in urls]
"""


class Tinyproxy:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            self.address = f"127.0.0.1:{reserved.getsockname()[1]}"
        self.url, self.log = f"http://{LOGIN}@{self.address}", folder / "log"
        (folder / "hosts").write_text("127.0.0.1 api.test\n127.0.0.1 cdn.api.test\n127.0.0.1 banned.test\n")
        (folder / "filter").write_text("banned\n")
        (folder / "conf").write_text(
            f"Listen 127.0.0.1\nPort {self.address.split(':')[1]}\nTimeout 60\nLogLevel Info\n"
            f'LogFile "{self.log}"\nFilter "{folder}/filter"\nBasicAuth ada {PASSWORD}\n'
        )
        env = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTS": str(folder / "hosts"), **NO_QUERIES}
        self.process = subprocess.Popen(["/usr/bin/tinyproxy", "-d", "-c", folder / "conf"], env=env)
        wait_until(lambda: self.log.exists() and "Accepting connections" in self.log.read_text())

    def targets(self):
        return re.findall(r"Request \(file descriptor \d+\): CONNECT (\S+)", self.log.read_text())

    def close(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def proxy(handler, tmp_path):
    with contextlib.closing(Tinyproxy(tmp_path)) as proxy:
        handler.env |= {"HANDLER_PROXY": proxy.url, **NO_QUERIES}
        yield proxy


@pytest.fixture
def site():
    with contextlib.closing(Site()) as site:
        yield site


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test -keyout key.pem"
    command += " -out cert.pem -addext subjectAltName=DNS:cdn.api.test -addext keyUsage=digitalSignature,keyCertSign"
    subprocess.run([tool("tests", "openssl"), *command.split()], cwd=folder, check=True, capture_output=True)
    with contextlib.closing(Site(folder / "cert.pem")) as site:
        yield site, (folder / "cert.pem").read_text()


@contextlib.contextmanager
def fake_proxy(answer):
    """Gives one connection this answer, or with None keeps it waiting. Yields its URL and what it was sent."""
    heard = []

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            heard.append(connection.recv(4096).decode())
            connection.recv(1) if answer is None else connection.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", heard


def assert_no_credentials(text):
    assert "sesame" not in text and TOKEN not in text, text


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("language", ["python", "node"])
def test_clients_reach_names_that_only_the_proxy_knows(handler, proxy, site, secure, layer, language):
    secure, trusted = secure[0], handler.write("trusted.pem", secure[1])
    flags = ["--sandbox", layer, "--read", trusted, "--net", "api.test", "--net", f"*.api.test:{secure.port}"]
    flags += ["--env", f"SSL_CERT_FILE={trusted}", "--env", f"NODE_EXTRA_CA_CERTS={trusted}"]
    urls = [site.url("api.test"), secure.url("cdn.api.test", "/large")]
    source = {"python": PYTHON_CLIENTS, "node": NODE_CLIENTS}[language]
    outcome = getattr(handler, language)(source, *flags, "--input", json.dumps(urls))
    assert outcome["ok"] and list(outcome["output"].values()) == [[5, LARGE]] * 2 and not outcome["warnings"], outcome
    assert sorted(proxy.targets()) == [f"api.test:{site.port}"] * 2 + [f"cdn.api.test:{secure.port}"] * 2


def test_the_grant_is_checked_before_the_proxy_is_asked(handler, proxy, site, secure):
    other = secure[0].port
    urls = [site.url("cdn.api.test"), f"http://api.test:{other}/", site.url("127.0.0.1"), f"http://{proxy.address}/"]
    outcome = handler.python(TRY, "--net", f"api.test:{site.port}", "--input", json.dumps(urls))
    assert outcome["output"] == [None] * 4 and proxy.targets() == [] and site.connections == 0
    assert outcome["refused_hosts"] == ["cdn.api.test", f"api.test:{other}", f"127.0.0.1:{site.port}", proxy.address]


def test_public_leaves_no_name_to_the_proxy_unless_the_operator_says_so(handler, proxy, site):
    urls = [site.url("api.test")]
    server = Server(handler, "--net", "public", settings='[grantable]\nnet = ["*.api.test"]')
    for fields in ({}, {"grants": {"net": ["api.test"]}}):
        outcome = server.run(TRY, input=urls, **fields)
        assert outcome["output"] == [None] and "proxy_resolves" in outcome["warnings"][0] and proxy.targets() == []
    assert server.run(GET, input=site.url("cdn.api.test"), grants={"net": ["cdn.api.test"]})["output"] == "hello"
    outcome = handler.python(TRY, "--net", "public", "--input", json.dumps(urls), env={"HANDLER_PROXY_RESOLVES": "1"})
    assert outcome["output"] == ["hello"]


def test_what_does_not_use_the_proxy_is_refused_or_says_so(handler, proxy, site):
    get = [GET, "--input", json.dumps(site.url("localhost"))]
    assert handler.python(*get, "--net", "localhost")["output"] == "hello"
    error = handler.python(*get, "--net", "any")["error"]
    assert error["kind"] == "denied" and "bypass the proxy" in error["message"]
    assert "bypass the proxy" in handler("exec", handler.write("a.sh", "true"), "--net", "any").stderr
    assert "do not go through the proxy" in handler.python(*get, "--sandbox", "off")["warnings"][0]
    failed = handler.python("def handler(input): raise KeyError()", "--sandbox", "off")
    assert "do not go through the proxy" in failed["warnings"][0] and failed["error"]["hint"] is None
    # This machine cannot resolve it, so an exception has nowhere to go.
    get = [GET, "--input", json.dumps(site.url("api.test")), "--net", "api.test"]
    assert not handler.python(*get, env={"HANDLER_NO_PROXY": "api.test"})["ok"]
    assert proxy.targets() == []


def test_a_refusal_names_its_cause(handler, proxy, site):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = unused.getsockname()[1]
        for url, target, cause in [
            (f"http://{proxy.address}", site.url("api.test"), "wants credentials"),
            (f"http://ada:wrong-sesame@{proxy.address}", site.url("api.test"), "refused the host's credentials"),
            (proxy.url, site.url("banned.test"), "does not allow that host or port (403)"),
            (proxy.url, f"http://api.test:{closed}/", "could not connect there"),
            (f"http://{LOGIN}@127.0.0.1:{closed}", site.url("api.test"), "cannot be reached: Connection refused"),
        ]:
            outcome = handler.python(GET, "--net", "*.test", "--input", json.dumps(target), env={"HANDLER_PROXY": url})
            assert cause in outcome["error"]["hint"] and "refused_hosts" not in outcome, outcome
            assert_no_credentials(json.dumps(outcome))
    caught = handler.python(TRY, "--net", "*.test", "--input", json.dumps([site.url("banned.test")]))
    assert caught["ok"] and f"banned.test:{site.port}" in caught["warnings"][0] and site.connections == 0


READ = "import socket\ndef handler(input): return socket.create_connection(('api.test', 25)).recv(99).decode()"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (f"HTTP/1.1 407 {TOKEN}\r\n\r\n".encode(), "refused the host's credentials (407)"),
        (b"", "closed the connection"),
        (b"SSH-2.0-server\r\n", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\n" + b"A: b\r\n" * 9000, "not HTTP"),
        (None, "had not answered yet"),
    ],
    ids=["echo", "closed", "other protocol", "endless", "silent"],
)
def test_a_broken_proxy_is_named(handler, answer, cause):
    with fake_proxy(answer) as (address, _):
        env = {"HANDLER_PROXY": f"http://{LOGIN}@{address}", **NO_QUERIES}
        outcome = handler.python(READ, "--net", "api.test", "--timeout", "3s" if answer is None else "60s", env=env)
    assert cause in outcome["error"]["hint"], outcome
    assert_no_credentials(json.dumps(outcome))


def test_credentials_are_decoded_and_a_server_may_speak_first(handler):
    with fake_proxy(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\nVia: x\r\n\r\n220 ready") as (address, heard):
        env = {"HANDLER_PROXY": f"http://a%40b:p%2F%C3%A9:@x@{address}/", **NO_QUERIES}
        assert handler.python(READ, "--net", "api.test", env=env)["output"] == "220 ready"
    token = base64.b64encode("a@b:p/é:@x".encode()).decode()
    assert heard == [f"CONNECT api.test:25 HTTP/1.1\r\nHost: api.test:25\r\nProxy-Authorization: Basic {token}\r\n\r\n"]


def test_the_credentials_reach_nobody_but_the_proxy(handler, proxy):
    handler.env |= {"HTTPS_PROXY": proxy.url, "COPY": f"-x ada:{PASSWORD}@proxy", "WORD": PASSWORD, "KEPT": "ada"}
    handler.env |= {"http_proxy": f"http://{proxy.address}", "https_proxy": proxy.address}
    source = "import os\ndef handler(input): return dict(os.environ)"
    for flags in (["--net", "api.test"], ["--sandbox", "off"], ["--runtime", "wasi"]):
        seen = handler.python(source, "--inherit-env", *flags, timeout=600)["output"]
        assert seen["KEPT"] == "ada" and ("http_proxy" in seen) == ("https_proxy" in seen) == ("--net" not in flags)
        assert_no_credentials(json.dumps(seen))
    script = handler("exec", handler.write("env.sh", "env"), "--inherit-env")
    check = handler("check", "python")
    assert "KEPT=ada" in script.stdout and f"go through http://{proxy.address}" in check.stdout
    assert_no_credentials(script.stdout + check.stdout + check.stderr)


@pytest.mark.parametrize("url", ["ada:sesame@h:1", "https://ada:sesame@h", "http://ada:sesame", "http://a:ses/ame@h"])
def test_a_bad_url_is_refused_and_not_shown(handler, url):
    handler.user_settings(f'proxy = "{url}"')
    done = handler("check")
    assert done.returncode == 2 and "line 1" in done.stderr and "the proxy's URL is not valid" in done.stderr
    assert "ses" not in done.stderr.replace(str(handler.root), "")


def test_a_projects_file_cannot_set_it(handler, proxy, site):
    get = ["run", "--lang", "python", "-e", GET, "--net", "api.test", "--input", json.dumps(site.url("api.test"))]
    settings = handler.write("handler.toml", f'proxy = "{proxy.url}"')
    done = handler(*get, env={"HANDLER_PROXY": None})
    assert done.returncode == 1 and "ignoring proxy" in done.stderr and proxy.targets() == []
    assert_no_credentials(done.stderr)
    assert "hello" in handler(*get, "--config", settings, env={"HANDLER_PROXY": None}).stdout


def test_a_handlers_profile_cannot_set_it(handler):
    handler.user_settings(f'[profiles.own]\nproxy = "http://{LOGIN}@127.0.0.1:1"\n[handlers.a]\nprofile = "own"')
    done = handler("serve", "--listen", "127.0.0.1:0", timeout=30)
    assert done.returncode == 2 and "line 4" in done.stderr and "applies only to a whole server" in done.stderr
    assert_no_credentials(done.stderr)
    assert Server(handler, "--profile", "own").run()["ok"]


def test_scripts_and_sessions_use_it(handler, proxy, site):
    curl = f"curl -s {site.url('api.test')} {site.url('banned.test')}"
    done = handler("exec", handler.write("get.sh", curl), "--net", "*.test")
    assert done.stdout == "hello" and "(403)" in done.stderr
    server = Server(handler, "--net", "*.test")
    assert handler("session", "exec", "1", curl).stdout.strip() == "hello"
    assert "(403)" in server.wait_for_log("a connection through the proxy failed")["cause"]
    assert_no_credentials(server.log_file.read_text())


def test_installers_and_builds_use_it(handler, proxy, site):
    with contextlib.closing(Registry()) as registry:
        registry.url = registry.url.replace("127.0.0.1", "cdn.api.test")
        registry.attach(handler).env["PIP_TRUSTED_HOST"] = "cdn.api.test"
        handler.env["http_proxy"] = f"http://{proxy.address}"
        registry.sdist("fetched", f"import urllib.request as r; FOUND = r.urlopen({site.url('api.test')!r}).read()")
        source = "import fetched\ndef handler(input): return fetched.FOUND.decode()"
        outcome = handler.python(source, "--with", "fetched", "--build", env={"HANDLER_BUILD_NET": "api.test"})
    assert outcome["output"] == "hello", outcome["error"]
    assert proxy.targets() == [f"api.test:{site.port}"]


def test_an_installer_keeps_a_registry_that_takes_the_proxys_account(handler, proxy):
    with contextlib.closing(Registry()) as own, contextlib.closing(Registry()) as fallback:
        own.wheel("shared", version="1.0")
        fallback.wheel("shared", version="2.0")
        own.attach(handler, "pip").env["PIP_INDEX_URL"] = own.url.replace("//", f"//{LOGIN}@") + "/simple"
        handler.env["PIP_CONFIG_FILE"] = handler.write("pip.conf", f"[global]\nindex-url = {fallback.url}/simple")
        outcome = handler.python("import shared\ndef handler(input): return shared.VERSION", "--with", "shared")
        assert outcome["output"] == "1.0" and not fallback.requests, outcome
        missing = handler.python("def handler(input): pass", "--with", "absent")
    assert missing["error"]["kind"] == "dependency"
    assert_no_credentials(json.dumps(missing))
