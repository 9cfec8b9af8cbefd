"""Stand-ins for the cloud's services, all on loopback."""

import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow.parquet as pq

from dien_batch._storage import Location

BUCKET = "shop"


@contextmanager
def gcs_emulator(folder):
    command = ["gcp_storage_emulator", "start", "--host=127.0.0.1", "--in-memory", "--quiet"]
    with serving([*command, f"--default-bucket={BUCKET}"], folder) as url:
        yield {"STORAGE_EMULATOR_HOST": url}


@contextmanager
def s3_server(folder):
    with serving(["moto.server", "--host=127.0.0.1"], folder) as url:
        urllib.request.urlopen(urllib.request.Request(f"{url}/{BUCKET}", method="PUT")).close()
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@contextmanager
def serving(module, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", *module, f"--port={port}"], cwd=folder, stdout=log, stderr=log
        )
    try:
        while not is_listening(port):
            assert server.poll() is None, (folder / "server.log").read_text()
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def json_api(answer):
    """Serves `answer(method, path, body) -> (status, body)`, and yields its port."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = answer(
                self.command, unquote(urlsplit(self.path).path), self.parse(request)
            )
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def parse(self, request):
            if self.headers.get_content_maintype() != "multipart":
                return json.loads(request or "{}")
            _, body, file, _ = request.split(f"--{self.headers.get_boundary()}".encode())
            body, file = (part.partition(b"\r\n\r\n")[2][:-2] for part in (body, file))
            return json.loads(body) | {"file": file}

        do_GET = do_POST = do_DELETE = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def upload(local, uri):
    for file in [local] if local.is_file() else sorted(local.rglob("*")):
        if file.is_file():
            name = "" if file == local else f"/{file.relative_to(local).as_posix()}"
            Location.parse(uri + name).write_bytes(file.read_bytes())
    return uri


def uploaded_job(job, root):
    store = root.partition(BUCKET)[0] + BUCKET
    tables = {name: _shared(job[name], store) for name in ("model", "candidates", "histories")}
    return {**job, **tables, "output": f"{root}/out"}


@cache
def _shared(local, store):
    """One copy for all tests, since each object slows the emulator down."""
    return upload(local, f"{store}/inputs{local}")


def read_remote(uri):
    folder = Location.parse(uri)
    return pq.read_table(folder.path, filesystem=folder.filesystem)


def names(uri):
    """Of the files under a folder."""
    folder = Location.parse(uri)
    files = (entry for entry in folder.entries(recursive=True) if entry.is_file)
    return sorted(entry.path.removeprefix(f"{folder.path}/") for entry in files)
