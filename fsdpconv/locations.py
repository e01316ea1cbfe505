"""Paths and URLs as the user gives them. A URL's password and query are secrets, and this is where they are hidden."""

from __future__ import annotations

import os
import re
from urllib.parse import SplitResult, urlsplit

from fsdpconv.regexes import regex

PathLike = str | os.PathLike[str]

# s3://bucket/run, simplecache::https://host/run
_URL = regex(r"([a-z]+::)*[a-z][a-z0-9+]+://")
# In a message. pathlib makes one slash of the two.
_URL_IN_TEXT = regex(r"\b([a-z][a-z0-9+]+):(/{1,2})([^\s\"<>]+)", re.IGNORECASE)
_QUERY_IN_TEXT = regex(r"(?<=\S)\?[\w.%-]+=[^\s\"'<>]*")
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "memory")
_SIGNED = regex(r"(sig|token|key|secret|cred|pass|pwd|auth|access|x-amz|x-goog|version)[\w-]*=", re.IGNORECASE)


def is_url(location: PathLike) -> bool:
    return _URL.match(os.fspath(location)) is not None


def _is_remote(text: str) -> bool:
    return is_url(text.lower()) and not text.startswith(("file://", "local://"))


def local_path(location: PathLike) -> str | None:
    """None for a place that takes fsspec to reach."""
    text = Location(location).secret
    if text.startswith(("file://", "local://")):
        return os.path.expanduser(text.partition("://")[2])
    return None if is_url(text) else os.path.expanduser(Location(location))


class Location(str):
    """As a string it is the printable form, so neither a message nor a result can show a secret by accident.

    Only `secret` opens what it names. Whatever else is made of it is a plain string without the secrets.
    """

    __slots__ = ("secret",)
    secret: str

    def __new__(cls, given: PathLike) -> Location:
        secret = given.secret if isinstance(given, Location) else os.fspath(given)
        location = super().__new__(cls, printable(secret) if _is_remote(secret) else secret)
        location.secret = secret
        return location

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    @property
    def queries(self) -> list[str]:
        """Two URLs that differ only in these are two files."""
        return [split(link).query for link in self.secret.split("::") if is_url(link)]

    def joined(self, name: str) -> Location:
        """For something inside this folder."""
        if not _is_remote(self.secret):
            return Location(f"{self.secret.rstrip('/')}/{name}")
        own, chained, rest = self.secret.partition("::")
        query = f"?{query}" if (query := split(own).query) else ""
        return Location(f"{own.removesuffix(query).rstrip('/')}/{name}{query}{chained}{rest}")


def split(url: str) -> SplitResult:
    """As urlsplit, for URLs as people paste them: a password may hold any character, and an object's key `?` or `#`."""
    scheme, _, rest = url.partition("://")
    # A port or a path would have ended the host before the colon.
    login = re.match(r"[^:/@]*:(?![0-9]*(/|$))[^@]*@([^/@]*@)*", rest)
    start = login[0] if login else ""
    try:
        parts = urlsplit(f"//{rest[len(start) :]}", allow_fragments=False)
    except ValueError:  # Brackets in what it takes for a host.
        path, _, query = rest[len(start) :].partition("?")
        parts = SplitResult("", "", path, query, "")
    # An object store takes no query, so `sweep?lr=1` is a name there, unless it was pasted from a signed URL.
    is_name = not _SIGNED.search(parts.query) if scheme in _OBJECT_STORES else "=" not in parts.query
    if not scheme.lower().startswith("http") and parts.query and is_name:
        parts = parts._replace(path=f"{parts.path}?{parts.query}", query="")
    return parts._replace(scheme=scheme, netloc=start + parts.netloc)


def printable(url: str) -> str:
    """Each link of a `::` chain without its password and its query."""
    links = []
    for link in re.split(r"::(?=[a-z][a-z0-9+]*(?:://|::))", url):
        if "://" in link:
            parts = split(link)
            login, _, host = parts.netloc.rpartition("@")
            # On the web a name alone is a token. Elsewhere it is a user, or Azure's container.
            user = "" if parts.scheme.lower().startswith("http") else login.partition(":")[0]
            link = f"{parts.scheme}://{f'{user}@' if user else ''}{host}{parts.path}"
        links.append(link)
    return "::".join(links)


def without_secrets(text: str) -> str:
    """For what a library has to say, which may quote a URL, or the one that a server redirected it to."""

    def hidden(match: re.Match[str]) -> str:
        url = match[3].rstrip(".,:;)]'`")
        return printable(f"{match[1]}://{url}").replace("://", f":{match[2]}", 1) + match[3][len(url) :]

    return _URL_IN_TEXT.sub(hidden, text)


def quoted(error: BaseException, location: Location | None = None) -> str:
    """A library's error as a clause for a message of ours. It was raised while `location` was being reached."""
    text = str(error)
    for link in location.secret.split("::") if location else ():
        text = text.replace(link, printable(link)) if is_url(link) else text
    text = _QUERY_IN_TEXT.sub("", without_secrets(text))
    return " ".join(text.split())[:300].rstrip(".") or type(error).__name__
