"""Uploads a plan's files, and publishes last those that make the folder load.

An object store cannot rename a folder, so shards go straight to their names, and empty marks say which are finished:

    .fsdpconv-partial/fresh                         OUT was empty before
    .fsdpconv-partial/run-<word>                    OUT is for a step of the run that this stands for
    .fsdpconv-partial/v1-<fingerprint>/begun        one conversion; the 1 is the version of this format
    .fsdpconv-partial/v1-<fingerprint>/<shard>      that shard is whole; with `.sound`, its values showed no damage
    .fsdpconv-partial/v1-<fingerprint>/done-<part>  a worker has finished its share

A lone run that replaces a model publishes nothing until it has uploaded all, so that a failure keeps the old one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from zlib_ng.zlib_ng import crc32

from fsdpconv.errors import DamagedError, OutputError, UnsupportedError
from fsdpconv.model.assets.collection import is_asset
from fsdpconv.notes import Notes
from fsdpconv.parallel import ThreadPool
from fsdpconv.writers.layouts.layout import ENTRY_POINTS, is_weight_file
from fsdpconv.writers.plan import Part, Plan, PlannedFile
from fsdpconv.writers.sinks.local.destination import STAGING
from fsdpconv.writers.sinks.local.files import Digest
from fsdpconv.writers.sinks.remote.folder import FRESH, RemoteFolder
from fsdpconv.writers.sinks.remote.uploads import Upload
from fsdpconv.writers.sinks.sink import Outcome, SinkOptions
from fsdpconv.writers.streaming import has_contents, stream

_BEGUN = "begun"


def discard_abandoned(folder: RemoteFolder, run: str, notes: Notes) -> None:
    """Remove the unfinished result of a step, if a job on this run began it in an empty folder."""
    with folder.writing():
        names = folder.entries()
        if {FRESH, f"run-{run}"} <= set(folder.names_in(STAGING)) and not set(names) & set(ENTRY_POINTS):
            folder.abort_uploads(is_weight_file, notes)
            for name in names:
                if is_weight_file(name) or is_asset(name):
                    folder.remove(name)
            folder.remove_folder(STAGING)


class RemoteSink:
    def __init__(self, folder: RemoteFolder, plan: Plan, options: SinkOptions, pool: ThreadPool, notes: Notes) -> None:
        self.label = folder.label
        self._folder, self._plan, self._options, self._pool, self._notes = folder, plan, options, pool, notes
        self._work = f"{STAGING}/v1-{options.fingerprint}-of-{options.part.of}"
        # A streamed file that makes the folder load can be published only by the process that has uploaded it.
        self._is_for_one = any(file.name in plan.entry_points for file in plan.streamed)
        self._holds_back = folder.only_file is not None
        self._held: dict[str, tuple[Upload, Digest]] = {}
        self._marks: list[str] = []
        self._published: list[str] = []
        self._in_hand: list[PlannedFile] = []

    def dry_run(self) -> None:
        if not (self._options.continues and self._holds_result()):
            self._admit()

    def _admit(self) -> None:
        self._folder.refuse_occupied()
        self._folder.refuse_reading([*self._outgoing(), *(file.name for file in self._plan.streamed)])

    def _outgoing(self) -> list[str]:
        """The files that make a folder load come first."""
        entries = self._folder.entries()
        for folder in set(self._plan.subfolders).intersection(entries):
            entries += [f"{folder}/{name}" for name in self._folder.names_in(folder)]
        names = [name for name in entries if self._plan.replaces(name) or name in self._plan.entry_points]
        return sorted(names, key=self._plan.commit_order, reverse=True)

    @contextmanager
    def opened(self) -> Iterator[bool]:
        with self._folder.writing():
            if self._options.continues and self._holds_result():
                self._tidy()
                yield False
                return
            self._admit()
            self._begin()
            try:
                yield True
            except (DamagedError, UnsupportedError):  # A CRC or a value is judged late, when its file is finished.
                for file in self._in_hand:
                    self._folder.remove(self._mark(file))
                for name in self._published:
                    self._folder.remove(name)
                raise
            finally:
                for upload, _ in self._held.values():
                    with suppress(Exception):  # The next run will, and the first error is the one to report.
                        upload.discard()

    def _begin(self) -> None:
        folder, is_alone = self._folder, self._options.part.of == 1
        own = {file.name for file in self._share_of(self._options.part)}
        folder.abort_uploads(lambda name: name in own or (is_alone and self._plan.replaces(name)), self._notes)
        if folder.only_file:
            return
        for other in folder.names_in(STAGING):
            if other.startswith("v1-") and (f"{STAGING}/{other}" != self._work or not self._options.continues):
                # Some stores go on listing the folder of a finished conversion, though it is empty.
                if not is_alone and not other.endswith("-of-1") and folder.names_in(f"{STAGING}/{other}"):
                    raise OutputError(
                        f"{self.label} holds parts of a conversion with another source, other options or another "
                        f"number of workers. Give every worker the same command, or delete its {STAGING}."
                    )
                folder.remove_folder(f"{STAGING}/{other}")
        if not folder.entries():
            folder.put(f"{STAGING}/{FRESH}", b"")
        if self._options.run:
            folder.put(f"{STAGING}/run-{self._options.run}", b"")
        loading = [name for name in self._outgoing() if name in self._plan.entry_points]
        self._holds_back = bool(loading) and (is_alone or self._is_for_one)
        for name in () if self._holds_back else loading:
            folder.remove(name)
        folder.put(f"{self._work}/{_BEGUN}", b"")
        self._marks = folder.names_in(self._work)

    def _share_of(self, part: Part) -> list[PlannedFile]:
        if self._is_for_one:
            return self._plan.streamed if part.number == 0 else []
        return [file for file in self._plan.share(part) if file.data is None]

    def shares(self) -> Iterator[list[PlannedFile]]:
        part = self._options.part
        self._in_hand = self._share_of(part)
        yield self._in_hand
        if part.of > 1 and not self._is_for_one:
            self._folder.put(f"{self._work}/done-{part.number}", b"")
            self._marks = self._folder.names_in(self._work)
            if not self._awaited():  # The last answers for the shares whose values nobody has checked.
                others = [file for file in self._plan.streamed if file not in self._in_hand]
                if doubted := [file for file in others if self._is_marked(file) and not self._is_trusted(file)]:
                    yield doubted

    def _awaited(self) -> list[int]:
        part = self._options.part
        if self._is_for_one or part.of == 1:
            return [0] if part.number else []
        return [number for number in range(part.of) if f"done-{number}" not in self._marks]

    def _mark(self, file: PlannedFile, suffix: str = "") -> str:
        return f"{self._work}/{file.name.replace('/', '_')}{suffix}"

    def _is_marked(self, file: PlannedFile, suffix: str = "") -> bool:
        return self._mark(file, suffix).rpartition("/")[2] in self._marks

    def _is_trusted(self, file: PlannedFile) -> bool:
        """Otherwise it is compared with the source, whose values are judged on the way. 0.2.0 judged none."""
        return self._is_marked(file, ".sound") and (not self._options.read_back or self._is_marked(file, ".verified"))

    def has(self, file: PlannedFile) -> bool:
        if not self._is_marked(file) or self._folder.size_of(file.name) != file.size:
            return False
        is_in_doubt = not self._is_trusted(file)
        return not is_in_doubt or self._is_copy_of(file)

    def expect(self, files: Sequence[PlannedFile]) -> None:
        self._pool.expect(sum(file.size for file in files))

    def write(self, file: PlannedFile) -> None:
        upload, digest = self._held[file.name] = self._folder.begin(file), Digest()

        def send(offset: int, block: memoryview) -> None:
            if self._options.read_back:
                digest.append((offset, len(block), crc32(block)))
            upload.write(block)

        stream(replace(file, in_order=True), send, self._pool)
        upload.finish()
        if not self._holds_back and file.name not in self._plan.entry_points:
            self._publish(file.name)
            self._published.append(file.name)
            suffixes = {
                ".sound": not self._options.has_seen_damage(),
                ".verified": self._options.read_back,
                "": True,
            }
            for suffix in filter(suffixes.get, suffixes):
                self._folder.put(self._mark(file, suffix), b"")

    def _publish(self, name: str) -> None:
        upload, digest = self._held[name]
        upload.publish()
        del self._held[name]
        self._folder.place.system.forget_listings()
        readers = ThreadPool(None, remote=True)
        if not all(readers.map(lambda block: crc32(self._folder.read(name, *block[:2])) == block[2], digest)):
            self._folder.remove(name)
            raise OutputError(f"{name} reads back from {self.label} differently from what was sent. Run again.")

    def commit(self) -> Outcome:
        folder, plan = self._folder, self._plan
        if not folder.only_file and _BEGUN not in self._marks:  # Another worker has committed, and tidied up.
            self._tidy()
            return Outcome(complete=True)
        if awaited := self._awaited():
            return Outcome(complete=False, awaited=awaited)
        for name in self._outgoing():
            if name not in plan.names or (self._holds_back and name in plan.entry_points):
                folder.remove(name)
        for name in set(plan.subfolders).intersection(folder.entries()):
            if not folder.names_in(name) and not any(each.startswith(f"{name}/") for each in plan.names):
                folder.remove_folder(name)
        for file in sorted(plan.files, key=lambda file: plan.commit_order(file.name)):
            if file.data is not None:
                folder.put(file.name, file.data)
            elif file.name in self._held:
                self._publish(file.name)
        self._tidy()
        return Outcome(complete=True)

    def _tidy(self) -> None:
        if not self._folder.only_file:
            self._folder.abort_uploads(self._plan.replaces, self._notes)
            self._folder.remove_folder(STAGING)

    def _holds_result(self) -> bool:
        """A worker that is run again may find that the others have finished the job."""
        smallest_first = sorted(self._plan.files, key=lambda file: file.size)
        is_alike = set(self._outgoing()) <= set(self._plan.names)
        is_alike = is_alike and all(self._folder.size_of(file.name) == file.size for file in smallest_first)
        return is_alike and all(map(self._is_copy_of, smallest_first))

    def _is_copy_of(self, file: PlannedFile) -> bool:
        return has_contents(file, partial(self._folder.read, file.name), self._pool.unwatched())
