"""What lies behind a URL that is OUT, and what may be done to it."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fsdpconv.codes import Code
from fsdpconv.errors import Error, OutputError, UsageError
from fsdpconv.locations import quoted
from fsdpconv.notes import Notes
from fsdpconv.readers.finding.search import holds_shards
from fsdpconv.readers.series.file_names import names_a_rank
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.storage.remote import RemotePlace
from fsdpconv.storage.retries import advice_if_hopeless, is_forbidden
from fsdpconv.writers.plan import PlannedFile
from fsdpconv.writers.sinks.local.destination import STAGING
from fsdpconv.writers.sinks.remote.uploads import Multipart, Renamed, Upload, abort_uploads, is_s3

FRESH = "fresh"
"""In the staging folder, it says that OUT was empty before an unfinished run."""


class RemoteFolder:
    """For an OUT that is one file, the folder around it, of which only that file counts."""

    def __init__(self, url: str, open_files: OpenFiles, *, overwrite: bool, is_file: bool) -> None:
        if url.startswith(("hf://", "http://", "https://")):
            raise UsageError(f"OUT cannot be {url}. To upload to the Hub, use `fsdpconv push SRC REPO_ID`.")
        out = open_files.place(url)
        assert isinstance(out, RemotePlace)
        self.label, self.overwrite, self._open_files = str(out), overwrite, open_files
        self.only_file = out.name if is_file else None
        self.place = out.parent if is_file else out
        self._files = out.system.files

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:  # Each client has exception classes of its own.
            reason = quoted(error, self.place.system.location)
            advice = advice_if_hopeless(error) or "Check the URL and the network, then run again."
            raise OutputError(f"Cannot write {self.label}: {reason}. The source is untouched. {advice}") from None

    def names_in(self, subfolder: str = "") -> list[str]:
        """As they are now."""
        self.place.system.forget_listings()
        folders, files = (self.place / subfolder if subfolder else self.place).listing()
        return sorted([*folders, *files])

    def entries(self) -> list[str]:
        if self.only_file:
            return [self.only_file] if (self.place / self.only_file).info() else []
        return [name for name in self.names_in() if name != STAGING]

    def refuse_checkpoint(self, *, but_ours: bool) -> None:
        out = self.place / self.only_file if self.only_file else self.place
        if self.only_file:
            is_misplaced = out.is_dir() or (
                out.is_file() and (out.name.endswith((".distcp", ".metadata")) or names_a_rank(out))
            )
        else:
            is_misplaced = out.is_file() or holds_shards(out, but_ours=but_ours)
        if is_misplaced:
            kind = "file" if self.only_file else "folder"
            raise OutputError(
                f"OUT is {self.label}, which is a checkpoint or no {kind}. Did you forget OUT? Name a new {kind} last."
            )

    def refuse_occupied(self) -> None:
        """What an interrupted run has left may be replaced unasked, unless that run was itself told to overwrite."""
        if not self.overwrite and self.entries() and (self.only_file or FRESH not in self.names_in(STAGING)):
            raise OutputError(
                f"{self.label} already holds files. Pass --overwrite to replace them, or name a new OUT.", Code.OCCUPIED
            )

    def refuse_reading(self, names: list[str]) -> None:
        for name in {str(self.place / name) for name in names} & {str(file) for file in self._open_files.files}:
            raise OutputError(f"{name} is being read, so it cannot be replaced. Choose another OUT.")

    def _path(self, name: str) -> str:
        return posixpath.join(self.place.path, name)

    def size_of(self, name: str) -> int | None:
        info = (self.place / name).info()
        return info.get("size") if info and info.get("type") == "file" else None

    def read(self, name: str, start: int, length: int) -> bytes:
        return self.place.system.fetch(self._path(name), start, start + length) if length else b""

    def put(self, name: str, data: bytes) -> None:
        if not is_s3(self._files):  # There this would create a bucket that was only mistyped.
            self._files.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)
        self._files.pipe_file(self._path(name), data)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(self._path(name))

    def remove_folder(self, name: str) -> None:
        """Not by fsspec's `rm`, which takes brackets and stars in a path for a pattern."""
        self.place.system.forget_listings()
        with suppress(FileNotFoundError):
            found = self._files.find(self._path(name), withdirs=not is_s3(self._files), detail=True)
            for path in sorted(found, reverse=True):  # What a folder holds comes before it.
                if found[path]["type"] != "directory":
                    self._files.rm_file(path)
                    continue
                # In an object store it has gone with its last file. adlfs removes one only as if it were a file.
                for remove in (self._files.rmdir, self._files.rm_file):
                    with suppress(OSError):
                        remove(path)

    def begin(self, file: PlannedFile) -> Upload:
        if is_s3(self._files):
            return Multipart(self._files, self._path(file.name), file.size)
        temporary = f".{file.name}{STAGING}" if self.only_file else f"{STAGING}/{file.name.replace('/', '_')}.tmp"
        return Renamed(self._files, self._path(file.name), self._path(temporary))

    def abort_uploads(self, is_ours: Callable[[str], bool], notes: Notes) -> None:
        try:
            if is_s3(self._files):
                abort_uploads(self._files, self.place.path, is_ours)
        except OSError as error:
            if not is_forbidden(error):
                raise
            notes.tell(
                "The bucket's unfinished uploads may not be listed, so any that a killed run left are still there."
            )
