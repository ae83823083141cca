"""A package registry on loopback, for pip, uv and npm, with packages that the tests make."""

import base64
import hashlib
import io
import json
import os
import re
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from conftest import tool


def machines_own_registries():
    """The variables with which installers reach the registries that this machine is set up for."""
    wanted = re.compile(r"^(pip|uv|npm_config|ssl)_|_proxy$|_ca_", re.IGNORECASE)
    env = {name: value for name, value in os.environ.items() if wanted.search(name)}
    pip_settings = Path.home() / ".config/pip/pip.conf"
    return {"HOME": Path.home(), **({"PIP_CONFIG_FILE": pip_settings} if pip_settings.exists() else {}), **env}


def tarball(root, files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"{root}/{name}")
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


# The backend of a package that has only its source. Its module gets the value that the build leaves in FOUND.
BACKEND = """import zipfile
FOUND = None
def get_requires_for_build_wheel(config_settings=None): return {asks!r}
def build_wheel(folder, config_settings=None, metadata_directory=None):
    exec({code!r}, globals())
    with zipfile.ZipFile(folder + "/{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in {files!r}.items():
            wheel.writestr(path, text.replace("FOUND = None", "FOUND = " + repr(FOUND)))
    return "{stem}-py3-none-any.whl"
"""


def stem_of(name, version):
    return f"{name.replace('-', '_')}-{version}"


def wheel_files(name, code, version, needs, files=None, python=">=3"):
    stem = stem_of(name, version)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Python: {python}\n"
    files = {
        f"{name.replace('-', '_')}/__init__.py": f"VERSION = {version!r}\n{code}",
        **(files or {}),
        f"{stem}.dist-info/METADATA": metadata + "".join(f"Requires-Dist: {need}\n" for need in needs),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{stem}.dist-info/RECORD"
    return {**files, record: "".join(f"{path},,\n" for path in [*files, record])}


class Registry:
    def __init__(self):
        self.files, self.projects, self.packuments, self.requests = {}, {}, {}, []
        # While this is clear, downloads stall.
        self.flowing = threading.Event()
        self.flowing.set()
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                registry.requests.append(unquote(self.path))
                kind, body = registry.answer(unquote(self.path))
                self.send_response(404 if body is None else 200)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body or b"")))
                self.send_header("Cache-Control", "no-store")
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body or b"")

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.handle_error = lambda *_: None
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def answer(self, path):
        area, _, name = path.replace("/npm/files/", "/files/").strip("/").partition("/")
        if area == "simple" and name in self.projects:
            links = (f'<a href="/files/{file}#sha256={self.digest(file)}">{file}</a>' for file in self.projects[name])
            return "text/html", "".join(links).encode()
        if area == "npm" and name in self.packuments:
            return "application/json", json.dumps(self.packuments[name]).encode()
        if area == "files":
            self.flowing.wait()
        return "application/octet-stream", self.files.get(name)

    def digest(self, file):
        return hashlib.sha256(self.files[file]).hexdigest()

    def downloads(self):
        return [path for path in self.requests if "/files/" in path]

    def serve(self, file, data):
        self.files[file] = data
        return f"{self.url}/files/{file}"

    def wheel(self, name, code="", version="1.0", needs=(), files=None, python=">=3"):
        stem, files = stem_of(name, version), wheel_files(name, code, version, needs, files, python)
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for path, text in files.items():
                archive.writestr(path, text)
        self.projects.setdefault(name, []).append(f"{stem}-py3-none-any.whl")
        return self.serve(f"{stem}-py3-none-any.whl", packed.getvalue())

    def source_package(self, name, code):
        """A package with no wheel, whose build runs `code`."""
        project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        self.projects.setdefault(name, []).append(f"{name}-1.0.tar.gz")
        return self.serve(f"{name}-1.0.tar.gz", tarball(f"{name}-1.0", {"pyproject.toml": project, "backend.py": code}))

    def sdist(self, name, code="", version="1.0", needs=(), build_needs=(), asks=()):
        """A package with no wheel, whose build runs `code` and gives one. Its backend `asks` for more build needs."""
        stem, files = stem_of(name, version), wheel_files(name, "FOUND = None", version, needs)
        system = f'requires = {json.dumps(build_needs)}\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        backend = BACKEND.format(asks=list(asks), code=code, stem=stem, files=files)
        self.projects.setdefault(name, []).append(f"{stem}.tar.gz")
        contents = {"pyproject.toml": f"[build-system]\n{system}", "backend.py": backend}
        return self.serve(f"{stem}.tar.gz", tarball(stem, contents))

    def hash(self, name, version="1.0"):
        """The hash of the one file that a Python package has at this version."""
        [file] = (file for file in self.projects[name] if file.startswith(stem_of(name, version)))
        return f"sha256:{self.digest(file)}"

    def npm(self, name, code="", version="1.0.0", files=None, **manifest):
        manifest = {"name": name, "version": version, "main": "index.js", **manifest}
        data = tarball("package", {"package.json": json.dumps(manifest), "index.js": code, **(files or {})})
        # A recent npm takes a tarball outside the registry's own path for a dependency by URL.
        url = self.serve(f"{name.replace('/', '-')}-{version}.tgz", data).replace("/files/", "/npm/files/")
        dist = {"tarball": url, "integrity": "sha512-" + base64.b64encode(hashlib.sha512(data).digest()).decode()}
        packument = self.packuments.setdefault(name, {"name": name, "versions": {}})
        packument["versions"][version] = {**manifest, "dist": dist}
        packument["dist-tags"] = {"latest": version}
        return url

    def attach(self, runner, installer="uv"):
        """Points a runner's installers here, and gives it a cache of its own but for the WASI engines."""
        engines = Path(runner.env["XDG_CACHE_HOME"]) / "handler/wasi"
        cache = runner.mkdir(runner.root / "cache/handler")
        if not runner.account:
            engines.mkdir(mode=0o700, parents=True, exist_ok=True)
            (cache / "wasi").symlink_to(engines)
        runner.sets = cache / "packages"
        runner.env |= {"XDG_CACHE_HOME": str(cache.parent), "npm_config_registry": f"{self.url}/npm/"}
        runner.env["PIP_INDEX_URL"] = f"{self.url}/simple"
        if installer == "uv":
            runner.env["UV_DEFAULT_INDEX"] = f"{self.url}/simple"
            runner.env["PATH"] += f":{tool('uv', 'uv').parent}"
        return runner

    def close(self):
        self.flowing.set()
        self.server.shutdown()
        self.server.server_close()
