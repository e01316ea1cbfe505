"""fsspec's file systems, each with what it needs in order to be read by range from many threads."""

from __future__ import annotations

import hashlib
import logging
import posixpath
import re
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from fsdpconv.errors import SourceError, UnsupportedError, missing_extra
from fsdpconv.locations import Location, printable, quoted, split, without_secrets
from fsdpconv.regexes import regex
from fsdpconv.storage.retries import retry_read

_EXTRAS = {"s3": "s3", "gs": "gcs"}
_SECONDS_OF_SILENCE = 60
_AT_COMMIT = regex(r"@[0-9a-f]{40}/")
_MOST_HANDLES = 64


def connect(location: Location) -> tuple[System, str]:
    """The system of a URL, and the path on it."""
    # Ranges are planned, and each is read once, so a cache would only copy whole files to disk.
    url = re.sub(r"^((simple|file|block)cache::)+", "", location.secret)
    url = re.sub(r"^gcs://", "gs://", re.sub(r"^s3a://", "s3://", url))  # One place has one name.
    scheme, location = url.partition("://")[0], Location(url)
    _keep_secrets_out_of_fsspecs_log()
    try:
        from fsspec.core import url_to_fs

        # Fresh listings: a cached one would hide a source that changed.
        files, path = url_to_fs(url, skip_instance_cache=True)
    except ImportError as error:
        raise missing_extra(_EXTRAS.get(scheme, "remote"), f"Reading {scheme}:// ({quoted(error, location)})") from None
    except ValueError as error:
        raise UnsupportedError(f"Cannot open {location}: {quoted(error, location)}.") from None
    except Exception as error:  # Archives and some servers are opened at once.
        raise SourceError(f"Cannot open {location}: {quoted(error, location)}.") from None
    # `tar cf run.tar .` puts ./ before every name.
    if scheme == "tar" and not path.startswith(".") and any(name.startswith("./") for name in files.index):
        path = f"./{path}"
    kinds = {"hf": _Hub, "http": _Web, "https": _Web, "file": System}
    kind = kinds.get(scheme, System if files.async_impl else _Serial)
    path = str(location) if kind is _Web else path  # There the path is the whole URL.
    return kind(files, location, path), path.rstrip("/")


@cache
def _keep_secrets_out_of_fsspecs_log() -> None:
    """At the level DEBUG it logs each URL."""

    def hide(record: logging.LogRecord) -> bool:
        record.msg, record.args, record.exc_info = without_secrets(record.getMessage()), (), None
        return True

    for name in ("fsspec", "fsspec.http", "fsspec.caching"):  # A logger's filter does not see its children's records.
        logging.getLogger(name).addFilter(hide)


class System:
    keeps_listings = True

    def __init__(self, files: Any, location: Location, path: str) -> None:
        self.files, self.location = files, location
        # A path alone does not say on which host, or in which archive, it is.
        own, chained, rest = location.partition("::")
        own, path = own.rstrip("/"), path.rstrip("/")
        self._before = own.removesuffix(path) if own.endswith(path) and path else None
        self._after = chained + rest

    def url_of(self, path: str) -> str:
        """Its printable form."""
        return (
            printable(self.files.unstrip_protocol(path) if self._before is None else self._before + path) + self._after
        )

    def identity_of(self, path: str) -> str:
        queries = "".join(self.location.queries).encode(errors="replace")
        return f"{self.url_of(path)} {hashlib.sha256(queries).hexdigest()}" if queries else self.url_of(path)

    def forget_listings(self) -> None:
        self.files.invalidate_cache()

    def parent_of(self, path: str) -> str:
        return posixpath.dirname(path)

    def may_change(self, path: str) -> bool:
        return True

    def info(self, path: str) -> dict[str, Any] | None:
        try:
            return retry_read(self.url_of(path), lambda: self._info(path), self.location)
        except FileNotFoundError:
            return None

    def kinds_in(self, path: str) -> dict[str, str]:
        """Whether each name in a folder is a file or a directory."""
        try:
            entries = retry_read(self.url_of(path), lambda: self._entries(path), self.location)
        except FileNotFoundError:
            return {}
        names = {entry["name"].rstrip("/"): entry["type"] for entry in entries}
        return {posixpath.basename(name): kind for name, kind in names.items() if name != path}

    def fetch(self, path: str, start: int, stop: int) -> bytes:
        def request() -> bytes:
            data = self._range(path, start, stop)
            if len(data) > stop - start:
                raise SourceError(f"The server of {self.url_of(path)} does not send parts of files. Download it first.")
            if len(data) < stop - start:
                raise OSError(f"the server sent {len(data):,} bytes where {stop - start:,} were asked for")
            return data

        return retry_read(self.url_of(path), request, self.location)

    def _info(self, path: str) -> dict[str, Any]:
        return dict(self.files.info(path))

    def _entries(self, path: str) -> list[dict[str, Any]]:
        return list(self.files.ls(path, detail=True))

    def _range(self, path: str, start: int, stop: int) -> bytes:
        return bytes(self.files.cat_file(path, start=start, end=stop))


class _Serial(System):
    """An archive, or a server with one connection. Its files share one position, so threads must take turns."""

    def __init__(self, files: Any, location: Location, path: str) -> None:
        super().__init__(files, location, path)
        self._turn = threading.Lock()
        self._handles: dict[str, Any] = {}

    def _info(self, path: str) -> dict[str, Any]:
        with self._turn:
            return super()._info(path)

    def _entries(self, path: str) -> list[dict[str, Any]]:
        with self._turn:
            return super()._entries(path)

    def _range(self, path: str, start: int, stop: int) -> bytes:
        with self._turn:
            # It is kept open, since a member of a zip archive is read from its start to get anywhere.
            handle = self._handles.pop(path, None) or self.files.open(path, "rb")
            handle.seek(start)
            data: bytes = handle.read(stop - start)
            self._handles[path] = handle
            if len(self._handles) > _MOST_HANDLES:
                self._handles.pop(next(iter(self._handles))).close()
            return data


class _Web(System):
    """A web server has no folders, only pages with links. Paths are printable, and each request adds the secrets."""

    keeps_listings = False

    def _with_login(self, path: str) -> str:
        given = split(self.location.secret)
        return f"{given.scheme}://{given.netloc}{split(path).path}"

    def _address(self, path: str) -> str:
        query = split(self.location.secret).query
        return f"{self._with_login(path)}?{query}" if query else self._with_login(path)

    def _info(self, path: str) -> dict[str, Any]:
        info = super()._info(self._address(path))
        if info.get("mimetype") == "text/html":
            with suppress(FileNotFoundError):
                return info | {"type": "directory"} if self._entries(path) else info
        return info

    def _entries(self, path: str) -> list[dict[str, Any]]:
        query = f"?{query}" if (query := split(self.location.secret).query) else ""
        entries = super()._entries(f"{self._with_login(path)}/{query}")
        # fsspec puts each link's name after the whole address. One that still has a query only sorts the page.
        entries = [entry | {"name": entry["name"].replace(f"/{query}", "", bool(query))} for entry in entries]
        return [entry | {"name": printable(entry["name"])} for entry in entries if "?" not in entry["name"]]

    def _range(self, path: str, start: int, stop: int) -> bytes:
        return super()._range(self._address(path), start, stop)


class _Hub(System):
    def parent_of(self, path: str) -> str:
        """A repository is a root: its owner's name cannot be listed."""
        is_root = re.fullmatch(r"(hf://)?((datasets|spaces|buckets)/)?[^/]+/[^/]+", path)
        return path if is_root else super().parent_of(path)

    def may_change(self, path: str) -> bool:
        return _AT_COMMIT.search(path) is None

    def _range(self, path: str, start: int, stop: int) -> bytes:
        """Its own file system reads megabytes past every range that it is asked for."""
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        response = get_session().get(self.files.url(path), headers=headers, timeout=_SECONDS_OF_SILENCE)
        if response.status_code == 404:
            raise FileNotFoundError(path)
        hf_raise_for_status(response)
        return bytes(response.content)
