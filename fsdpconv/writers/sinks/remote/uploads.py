"""One file on its way to a server. It does not show under its name until it is published."""

from __future__ import annotations

import posixpath
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

_LEAST_PART = 16 << 20
_MOST_PARTS = 9000  # S3 allows 10,000.
_PARTS_IN_FLIGHT = 4
# The systems whose `mv` is one rename, of just the path that it is given.
_RENAMING = {"file", "sftp", "ftp", "smb", "hdfs", "webhdfs", "dbfs"}
_LEAST_COPY_SECONDS = 600
_SLOWEST_COPY = 5 << 20  # Bytes a second.


class Upload(Protocol):
    def write(self, block: memoryview) -> None:
        """The blocks come in order."""

    def finish(self) -> None: ...

    def publish(self) -> None: ...

    def discard(self) -> None: ...


def is_s3(files: Any) -> bool:
    return hasattr(files, "call_s3")


class Multipart:
    """S3 holds the parts back until the upload is completed. They are of one size, as some of its imitators need."""

    def __init__(self, files: Any, path: str, size: int) -> None:
        bucket, key, _ = files.split_path(path)
        self._files, self._part_size = files, max(_LEAST_PART, -(-size // _MOST_PARTS))
        self._names = {"Bucket": bucket, "Key": key}
        self._names["UploadId"] = self._call("create_multipart_upload")["UploadId"]
        self._buffer = bytearray()
        self._senders = ThreadPoolExecutor(_PARTS_IN_FLIGHT)
        self._in_flight: deque[Future[dict[str, Any]]] = deque()
        self._parts: list[dict[str, Any]] = []

    def _call(self, method: str, **arguments: Any) -> Any:
        """s3fs retries, and adds its own settings, such as those for encryption."""
        return self._files.call_s3(
            method, self._files.s3_additional_kwargs, self._files.req_kw, **self._names, **arguments
        )

    def write(self, block: memoryview) -> None:
        while block:
            room = self._part_size - len(self._buffer)
            self._buffer += block[:room]
            block = block[room:]
            if len(self._buffer) == self._part_size:
                self._send()

    def _send(self) -> None:
        if len(self._in_flight) == _PARTS_IN_FLIGHT:
            self._parts.append(self._in_flight.popleft().result())
        number = len(self._parts) + len(self._in_flight) + 1
        self._in_flight.append(self._senders.submit(self._send_part, number, self._buffer))
        self._buffer = bytearray()

    def _send_part(self, number: int, data: bytearray) -> dict[str, Any]:
        answer = self._call("upload_part", PartNumber=number, Body=data)
        return {"PartNumber": number} | {key: answer[key] for key in ("ETag", "ChecksumSHA256") if key in answer}

    def finish(self) -> None:
        if self._buffer or not self._in_flight:
            self._send()
        while self._in_flight:
            self._parts.append(self._in_flight.popleft().result())
        self._senders.shutdown()

    def publish(self) -> None:
        self._call("complete_multipart_upload", MultipartUpload={"Parts": self._parts})

    def discard(self) -> None:
        self._senders.shutdown(cancel_futures=True)
        self._call("abort_multipart_upload")


def abort_uploads(files: Any, folder: str, is_ours: Callable[[str], bool]) -> None:
    """Those that a killed run has left. S3 charges for their parts, and no listing of the folder shows them."""
    bucket, key, _ = files.split_path(folder)
    prefix, page = f"{key}/" if key else "", dict[str, str]()
    while True:
        answer = files.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix, **page)
        for upload in answer.get("Uploads", ()):
            if is_ours(upload["Key"].removeprefix(prefix)):
                with suppress(FileNotFoundError):
                    files.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )
        if not answer.get("IsTruncated"):
            return
        page = {"KeyMarker": answer["NextKeyMarker"], "UploadIdMarker": answer["NextUploadIdMarker"]}


class Renamed:
    """On any other system, the file is written under a temporary name."""

    def __init__(self, files: Any, path: str, temporary: str) -> None:
        self._files, self._path, self._temporary = files, path, temporary
        for each in (path, temporary):
            files.makedirs(posixpath.dirname(each), exist_ok=True)
        self._stream, self._size = files.open(temporary, "wb"), 0

    def write(self, block: memoryview) -> None:
        self._stream.write(bytes(block))
        self._size += len(block)

    def finish(self) -> None:
        self._stream.close()

    def publish(self) -> None:
        """Not by fsspec's own `mv`, which takes brackets and stars in a path for a pattern."""
        files = self._files
        protocols = {files.protocol} if isinstance(files.protocol, str) else set(files.protocol)
        if protocols & _RENAMING:
            files.mv(self._temporary, self._path)
        elif "gs" in protocols and hasattr(files, "mv_file"):  # One request, which copies nothing.
            files.mv_file(self._temporary, self._path)
        else:
            files.cp_file(self._temporary, self._path)
            self._await_copy()
            files.rm_file(self._temporary)

    def _await_copy(self) -> None:
        """adlfs only starts a copy. Until that ends the new blob is empty, and it fails if its source is removed."""
        deadline = time.monotonic() + _LEAST_COPY_SECONDS + self._size / _SLOWEST_COPY
        while True:
            self._files.invalidate_cache()
            if self._files.size(self._path) == self._size:
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"the store has not finished copying {posixpath.basename(self._path)}")
            time.sleep(1)

    def discard(self) -> None:
        self._stream.close()
        self._files.rm_file(self._temporary)
