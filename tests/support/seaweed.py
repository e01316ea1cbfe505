"""A real S3 server on loopback: SeaweedFS, with a proxy before it that counts reads and can fail them."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

KEY, SECRET = "testing", "madeUpForTheTests"
# .ci/run installs it into the virtual environment.
WEED = shutil.which("weed", path=os.pathsep.join([f"{sys.prefix}/seaweedfs/bin", os.environ.get("PATH", "")]))
_PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def client_for(port):
    return botocore.session.get_session().create_client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=Config(retries={"total_max_attempts": 1}, proxies={}),
    )


def _free_ports():
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in _PORTS}


@contextmanager
def seaweed(folder):
    """Gives the port of its S3 gateway."""
    user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    ports = _free_ports()
    line = [WEED, "server", "-s3", "-s3.config=users.json", "-ip=127.0.0.1", "-dir=.", "-master.telemetry=false"]
    line += ["-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=1000", "-volume.minFreeSpace=0"]
    line += ["-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
    line += [f"-{name}={port}" for name, port in ports.items()]
    with open(folder / "log", "w") as log, subprocess.Popen(line, cwd=folder, stdout=log, stderr=log) as server:
        try:
            client, deadline = client_for(ports["s3.port"]), time.monotonic() + 120
            while not _takes_objects(client):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-2000:]
                time.sleep(0.2)
            yield ports["s3.port"]
        finally:
            server.kill()


def _takes_objects(client):
    with suppress(BotoCoreError, ClientError):
        client.create_bucket(Bucket="ready")
    with suppress(BotoCoreError, ClientError):
        return client.put_object(Bucket="ready", Key="probe", Body=b"x" * 4096)
    return False


class Proxy(ThreadingHTTPServer):
    """`before_read` may give a status, and S3's name for the error, to answer a ranged read with."""

    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.port, self.reads, self.whole_reads, self.before_read = port, [], [], lambda: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            proxy.reads.append((self.path.rpartition("/")[2], int(match[1]), int(match[2]) + 1))
            if failure := proxy.before_read():
                status, name = failure.split()
                error = f"<Error><Code>{name}</Code><Message>{name}</Message></Error>".encode()
                return self.reply(int(status), [("Content-Length", len(error))], error)
        elif self.command == "GET" and "?" not in self.path:
            proxy.whole_reads.append(self.path)
        connection = http.client.HTTPConnection("127.0.0.1", proxy.port)
        connection.request(self.command, self.path, body, dict(self.headers))  # The signature covers Host.
        answer = connection.getresponse()
        data = answer.read()
        connection.close()
        headers = [(name, value) for name, value in answer.getheaders() if name != "Transfer-Encoding"]
        self.reply(answer.status, headers + [("Content-Length", len(data))] * answer.chunked, data)

    def reply(self, status, headers, data):
        with suppress(ConnectionError):  # Some tests kill the client.
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
