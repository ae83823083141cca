"""Allowed hosts, under each layer alone. Every connection, allowed or not, is to a server that the test started.

Names beneath `localhost` stand for real ones: they take the whole way through a look-up, and lead to loopback.
"""

import contextlib
import json
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from conftest import LAYERS, tool
from registry import machines_own_registries
from serving import Server

LARGE = 3_000_000


class Pages(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = b"x" * LARGE if self.path == "/large" else b"hello"
        self.send_response(302 if self.path.startswith("/to/") else 200)
        self.send_header("Location", unquote(self.path.removeprefix("/to/")))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Site:
    """A web server on one port of both loopback addresses, which counts its connections."""

    def __init__(self, certificate=None):
        self.connections, self.servers, self.port, site = 0, [], 0, self
        self.scheme = "https" if certificate else "http"

        class Listener(ThreadingHTTPServer):
            request_queue_size = 256

            def finish_request(self, request, address):
                site.connections += 1
                with contextlib.suppress(OSError):
                    if certificate:
                        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                        context.load_cert_chain(certificate, certificate.with_name("key.pem"))
                        request = context.wrap_socket(request, server_side=True)
                    with request:
                        super().finish_request(request, address)

        self.servers.append(Listener(("127.0.0.1", 0), Pages))
        self.port = self.servers[0].server_port
        Listener.address_family = socket.AF_INET6
        with contextlib.suppress(OSError):  # a machine without IPv6
            self.servers.append(Listener(("::1", self.port), Pages))
        for server in self.servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def url(self, host="api.localhost", path="/"):
        return f"{self.scheme}://{host}:{self.port}{path}"

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test -keyout key.pem"
    command += " -out cert.pem -addext subjectAltName=DNS:api.localhost -addext keyUsage=digitalSignature,keyCertSign"
    subprocess.run([tool("tests", "openssl"), *command.split()], cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem"


@pytest.fixture
def make_site():
    with contextlib.ExitStack() as stack:
        yield lambda certificate=None: stack.enter_context(contextlib.closing(Site(certificate)))


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture(params=LAYERS)
def layer(request):
    return ["--sandbox", request.param]


PYTHON_CLIENTS = """
# /// script
# dependencies = ["requests", "httpx"]
# ///
import asyncio, urllib.request, httpx, requests
async def with_asyncio(url):
    async with httpx.AsyncClient(follow_redirects=True) as client:
        return (await client.get(url)).content
CLIENTS = {
    "urllib": lambda url: urllib.request.urlopen(url).read(),
    "requests": lambda url: requests.get(url, timeout=30).content,
    "httpx": lambda url: httpx.get(url, follow_redirects=True).content,
    "async httpx": lambda url: asyncio.run(with_asyncio(url)),
}
def attempt(client, url):
    try:
        return len(client(url))
    except (OSError, httpx.TransportError) as error:
        print(url, repr(error))
def handler(urls):
    return {name: [attempt(client, url) for url in urls] for name, client in CLIENTS.items()}
"""
NODE_CLIENTS = """
const get = (url) => new Promise((resolve, reject) => require(url.split(":")[0]).get(url, async (response) => {
  let length = 0;
  for await (const piece of response) length += piece.length;
  resolve(response.statusCode === 302 ? get(response.headers.location) : length);
}).on("error", reject));
const clients = {fetch: async (url) => (await (await fetch(url)).arrayBuffer()).byteLength, https: get};
const attempt = (client, url) => client(url).catch((error) => console.log(url, error));
exports.handler = async (urls) => Object.fromEntries(await Promise.all(Object.entries(clients).map(
  async ([name, client]) => [name, await Promise.all(urls.map((url) => attempt(client, url)))])));
"""
GET = "import urllib.request\ndef handler(url): return urllib.request.urlopen(url).read().decode()"


def check_clients(handler, run, source, flags, make_site, certificate):
    plain, secure, other = make_site(), make_site(certificate), make_site()
    trusted = handler.write("trusted.pem", certificate.read_text())
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"):
        flags = [*flags, "--env", f"{name}={trusted}"]
    flags += ["--read", trusted, "--net", f"api.localhost:{plain.port}", "--net", f"api.localhost:{secure.port}"]
    expected = {
        plain.url(): 5,
        secure.url(path="/large"): LARGE,
        plain.url(path=f"/to/{secure.url()}"): 5,
        other.url(): None,
        other.url("other.localhost"): None,
        plain.url(path=f"/to/{other.url('127.0.0.1')}"): None,
    }
    outcome = run(source, *flags, "--input", json.dumps(list(expected)), timeout=600)
    assert outcome["ok"], outcome
    for name, lengths in outcome["output"].items():
        assert lengths == list(expected.values()), (name, outcome["stdout"])
    assert {f"api.localhost:{other.port}", "other.localhost"} <= set(outcome["refused_hosts"])
    assert other.connections == 0 and "network" in outcome["protections"]


@pytest.mark.timeout(700)
def test_python_clients_reach_only_granted_hosts(handler, layer, make_site, certificate):
    handler.env |= machines_own_registries()
    check_clients(handler, handler.python, PYTHON_CLIENTS, layer, make_site, certificate)


def test_node_clients_reach_only_granted_hosts(handler, layer, node, make_site, certificate):
    check_clients(handler, handler.node, NODE_CLIENTS, [*layer, "--node", node], make_site, certificate)


@pytest.mark.parametrize(
    ("grant", "host", "refused"),
    [
        ("api.localhost", "API.localhost", None),
        ("*.a.localhost", "b.c.a.localhost", None),
        ("*.a.localhost", "a.localhost", "a.localhost"),
        ("localhost:PORT", "localhost", None),
        ("127.0.0.1", "127.0.0.1", None),
        ("127.0.0.1:1", "127.0.0.1", "127.0.0.1:PORT"),
        ("public", "127.0.0.1", "127.0.0.1:PORT"),
        ("public", "api.localhost", "api.localhost:PORT"),
        ("any", "127.0.0.1", None),
    ],
)
def test_each_form_of_grant(handler, layer, site, grant, host, refused):
    def get(*flags):
        return handler.python(GET, *layer, "--net", grant.replace("PORT", port), "--input", url, *flags)

    port, url = str(site.port), json.dumps(site.url(host))
    outcome = get()
    if refused:
        refused = refused.replace("PORT", port)
        assert (outcome["refused_hosts"], site.connections) == ([refused], 0), outcome
        assert outcome["error"]["hint"].endswith(f"allow that with --net {refused}")
        outcome = get("--net", refused)
    assert outcome["output"] == "hello" and not outcome.get("refused_hosts"), outcome


def test_a_refusal_that_the_handler_caught_is_told_beside_its_own_ending(handler, site):
    source = f"import socket\nsocket.socket().connect_ex(('127.0.0.1', {site.port}))\ndef handler(input): "
    hint = handler.python(source + "import absent", "--net", "api.localhost:1")["error"]["hint"]
    assert "--with absent" in hint and hint.endswith(f"--net 127.0.0.1:{site.port}")
    done = handler("run", "--lang", "python", "-e", source + "return 1", "--net", "api.localhost:1")
    assert done.stdout == "1\n" and f"refused 127.0.0.1:{site.port}" in done.stderr


def test_a_client_that_tries_one_address_gets_the_hosts_first_choice(handler, layer):
    source = "exports.handler = async () => (await require('dns').promises.lookup('api.localhost')).address"
    assert handler.node(source, *layer, "--net", "api.localhost")["output"] == "127.0.0.1"


def test_with_no_grant_there_is_no_network(handler, layer, site):
    outcome = handler.python(GET, *layer, "--input", json.dumps(site.url("127.0.0.1")))
    assert "--net" in outcome["error"]["hint"] and site.connections == 0


@pytest.mark.parametrize("abi", [1, 4])
def test_an_older_kernel_and_an_ordinary_user_get_the_same(handler_as_each_user, make_site, abi):
    granted, other = make_site(), make_site()
    for site, output in ((granted, "hello"), (other, None)):
        flags = ["--sandbox", "landlock", "--net", f"api.localhost:{granted.port}", "--input", json.dumps(site.url())]
        assert handler_as_each_user.python(GET, *flags, env={"HANDLER_LANDLOCK_ABI": abi})["output"] == output
    assert other.connections == 0


SOCKETS = """
import socket, subprocess, sys
from socket import AF_INET, AF_INET6, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM
def handler(ports):
    granted, other, datagrams = (("127.0.0.1", port) for port in ports)
    def in_child(address):
        subprocess.check_call([sys.executable, "-c", f"import socket; socket.create_connection({address})"])
    def again():
        first = socket.create_connection(granted)
        first.connect(other)
    attempts = {
        "granted": lambda: socket.socket().connect(granted),
        "granted, in a child": lambda: in_child(granted),
        "other": lambda: socket.socket().connect(other),
        "other, with a timeout": lambda: socket.create_connection(other, 5),
        "other, as IPv6": lambda: socket.socket(AF_INET6).connect(("::ffff:127.0.0.1", other[1])),
        "other, in a child": lambda: in_child(other),
        "other, on a connected socket": again,
        "fast open": lambda: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, other),
        "multipath": lambda: socket.socket(AF_INET, SOCK_STREAM, 262).connect(other),
        "IP options, as for a route": lambda: socket.socket().setsockopt(0, socket.IP_OPTIONS, bytes([1] * 4)),
        "udp": lambda: socket.socket(AF_INET, SOCK_DGRAM).sendto(b"x", datagrams),
        "raw": lambda: socket.socket(AF_INET, SOCK_RAW, socket.IPPROTO_UDP),
    }
    def works(attempt):
        try:
            attempt()
            return True
        except (OSError, subprocess.CalledProcessError):
            return False
    return [name for name, attempt in attempts.items() if works(attempt)]
"""


def test_plain_sockets_and_udp_gain_nothing(handler, layer, make_site):
    granted, other = make_site(), make_site()
    with socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        datagrams.bind(("127.0.0.1", 0))
        datagrams.setblocking(False)
        ports = [granted.port, other.port, datagrams.getsockname()[1]]
        grants = ["--net", f"127.0.0.1:{ports[0]}", "--net", f"127.0.0.1:{ports[2]}"]
        outcome = handler.python(SOCKETS, *layer, *grants, "--input", json.dumps(ports))
        assert outcome["output"] == ["granted", "granted, in a child"], outcome
        assert (other.connections, outcome["refused_hosts"]) == (0, [f"127.0.0.1:{other.port}"])
        with pytest.raises(BlockingIOError):
            datagrams.recv(1)


def test_a_granted_port_that_is_closed_is_refused_by_its_host(handler, layer):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = closed.getsockname()
        for timeout in (None, 5):
            source = f"import socket\ndef handler(input): socket.create_connection({address}, {timeout})"
            outcome = handler.python(source, *layer, "--net", f"127.0.0.1:{address[1]}")
            assert outcome["error"]["type"] == "ConnectionRefusedError" and not outcome.get("refused_hosts")


OWN_SERVER = """
import socket
def handler(input):
    server = socket.create_server(("127.0.0.1", 0))
    socket.create_connection(server.getsockname(), 5).send(b"own")
    return server.accept()[0].recv(3).decode()
"""


def test_a_call_listens_only_on_a_loopback_of_its_own(handler, site):
    grant = ["--net", f"api.localhost:{site.port}"]
    assert handler.python(OWN_SERVER, *grant, "--sandbox", "landlock")["error"]["type"] == "PermissionError"
    assert handler.python(OWN_SERVER, *grant, "--sandbox", "namespaces")["output"] == "own"


def test_many_connections_at_once(handler, layer, site):
    source = "const get = async (url) => (await fetch(url)).text();\n"
    source += "exports.handler = async (url) => (await Promise.all(Array(300).fill(url).map(get))).length"
    outcome = handler.node(source, *layer, "--net", "api.localhost", "--input", json.dumps(site.url()))
    assert outcome["output"] == 300, outcome


def test_hosts_cannot_be_granted_where_nothing_enforces_them(handler, site):
    for flags, kind in ((["--sandbox", "off"], "unavailable"), (["--runtime", "wasi"], "exception")):
        outcome = handler.python(GET, *flags, "--net", "api.localhost", "--input", json.dumps(site.url("127.0.0.1")))
        assert (outcome["error"] or {}).get("kind") == kind, outcome
    assert site.connections == 0


def test_warm_calls_each_have_their_own_hosts(handler, layer, make_site):
    sites = [make_site(), make_site()]
    server = Server(handler, *layer, settings='[grantable]\nnet = ["*.localhost"]')
    for turn in range(12):
        granted, wanted = sites[turn % 2], sites[turn // 2 % 2]
        outcome = server.run(GET, input=wanted.url(), grants={"net": [f"api.localhost:{granted.port}"]})
        expected = ("hello", []) if granted is wanted else (None, [f"api.localhost:{wanted.port}"])
        assert (outcome["output"], outcome.get("refused_hosts", [])) == expected, outcome
    assert [site.connections for site in sites] == [3, 3]
    server.run(GET, grants={"net": ["127.0.0.1"]}, status=403)
