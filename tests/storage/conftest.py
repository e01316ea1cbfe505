import os

import fsspec.config
import pytest

from tests.support.common import snapshot
from tests.support.seaweed import KEY, SECRET, WEED, Proxy, client_for, seaweed
from tests.support.web import Web


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Web() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if not WEED:
        pytest.skip("The S3 tests need SeaweedFS: `weed` is not on PATH. conda-forge has it as seaweedfs.")
    with seaweed(tmp_path_factory.mktemp("seaweed")) as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    """A new bucket. fsdpconv reaches it through the proxy, and the test's own client directly."""
    proxy, client, bucket = Proxy(s3_port), client_for(s3_port), f"bucket-{os.urandom(4).hex()}"
    endpoint = f"http://127.0.0.1:{proxy.server_port}"
    # Explicit credentials, so that no client goes looking for a cloud machine's.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    once = {"retries": {"total_max_attempts": 1}}
    settings = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET, "config_kwargs": once}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr("fsdpconv.storage.retries._RETRY_DELAYS", (0, 0, 0))
    client.create_bucket(Bucket=bucket)

    def upload(folder):
        for name, data in snapshot(folder).items():
            client.put_object(Bucket=bucket, Key=f"run/{name}", Body=data)
        return f"s3://{bucket}/run"

    def download(prefix):
        keys = [each["Key"] for each in client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/").get("Contents", ())]
        return {
            key.removeprefix(f"{prefix}/"): client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys
        }

    proxy.upload, proxy.download, proxy.url = upload, download, f"s3://{bucket}"
    proxy.variables = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "FSSPEC_S3_ENDPOINT_URL": endpoint}
    proxy.presigned = lambda key: client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})
    proxy.unfinished = lambda: client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
    with proxy:
        yield proxy
        proxy.shutdown()
    assert not proxy.whole_reads
