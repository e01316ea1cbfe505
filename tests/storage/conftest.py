"""moto's S3 server on loopback, with the requests counted."""

import os
import re
import threading
from types import SimpleNamespace

import boto3
import fsspec.config
import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from tests.support.common import snapshot

CREDENTIALS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing", "region_name": "us-east-1"}


@pytest.fixture
def s3(monkeypatch):
    application, state = (
        DomainDispatcherApplication(create_backend_app),
        SimpleNamespace(reads=[], before_read=lambda: None),
    )

    def counting(environ, start_response):
        if match := re.fullmatch(r"bytes=(\d+)-(\d+)", environ.get("HTTP_RANGE", "")):
            if status := state.before_read():
                start_response(status, [("Content-Length", "0")])
                return [b""]
            state.reads.append((environ["PATH_INFO"].rpartition("/")[2], int(match[1]), int(match[2]) + 1))
        else:
            assert environ["REQUEST_METHOD"] != "GET" or environ["QUERY_STRING"], "a whole object was fetched"
        return application(environ, start_response)

    server = make_server("127.0.0.1", 0, counting, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint, bucket = f"http://127.0.0.1:{server.port}", f"bucket-{os.urandom(4).hex()}"
    # Explicit credentials, so that no client goes looking for a cloud machine's.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    once = {"retries": {"total_max_attempts": 1}}
    settings = {"endpoint_url": endpoint, "key": "testing", "secret": "testing", "config_kwargs": once}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr("fsdpconv.storage.retries._RETRY_DELAYS", (0, 0, 0))
    client = boto3.client("s3", endpoint_url=endpoint, **CREDENTIALS)
    client.create_bucket(Bucket=bucket)

    def upload(folder):
        for name, data in snapshot(folder).items():
            client.put_object(Bucket=bucket, Key=f"run/{name}", Body=data)
        return f"s3://{bucket}/run"

    def download(prefix):
        keys = [each["Key"] for each in client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/").get("Contents", ())]
        return {key.removeprefix(f"{prefix}/"): server_side(key) for key in keys}

    def server_side(key):
        return s3_backends[DEFAULT_ACCOUNT_ID]["aws"].get_object(bucket, key).value

    state.upload, state.download, state.url, state.endpoint = upload, download, f"s3://{bucket}", endpoint
    state.client = client
    state.unfinished = lambda: client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
    yield state
    server.shutdown()
