"""Claims a DCP folder, and reads its one `.metadata` or each rank's."""

from contextlib import suppress
from typing import Any

from fsdpconv import limits
from fsdpconv.codes import Code
from fsdpconv.containers import unpickler
from fsdpconv.containers.pickle_guard import Incomplete, end_of
from fsdpconv.errors import DamagedError, parsing, truncated
from fsdpconv.notes import Notes
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.dcp import torch_112
from fsdpconv.readers.dcp.files import DcpFiles, rank_of
from fsdpconv.readers.dcp.items import Items
from fsdpconv.readers.dcp.scan import scan
from fsdpconv.readers.dcp.table import Table
from fsdpconv.readers.dcp.twins import twins
from fsdpconv.readers.format import Candidate, Format
from fsdpconv.regexes import regex
from fsdpconv.storage.base import File, Place
from fsdpconv.text import natural, some

METADATA = ".metadata"
OWN_DATA_FILE = regex(r"fsdpconv-[0-9]+\.distcp")
"""What to-dcp writes. torch names its own after their ranks."""
_UNFINISHED_METADATA = ".metadata.tmp"
_RANK_METADATA = regex(r"__[0-9]+\.metadata")
_WORTH_SCANNING = 32 << 10
_LARGE_METADATA = 64 << 20
_MUCH_NEWER_SECONDS = 1800


def _claim(folder: Place, names: list[str]) -> list[Candidate]:
    files = [folder / name for name in names if name.endswith(".distcp") or _is_metadata(name)]
    return [Candidate(DCP, "*.distcp", [folder], files, sharded=True, whole_folder=True)] if files else []


def is_own_result(candidate: Candidate) -> bool:
    """Whether to-dcp wrote it, and no trainer has saved into its folder since."""
    names = {file.name for file in candidate.files} - {METADATA}
    return candidate.format is DCP and bool(names) and all(map(OWN_DATA_FILE.fullmatch, names))


def _is_metadata(name: str) -> bool:
    return name in (METADATA, _UNFINISHED_METADATA) or _RANK_METADATA.fullmatch(name) is not None


def _read(candidate: Candidate, notes: Notes) -> Checkpoint:
    files = DcpFiles(candidate)
    names = _metadata_names(candidate, files)
    table = Table(files, f".metadata in {candidate}")
    with unpickler.collector_paused():
        for name in names:
            file = files.require(name)
            with parsing(file):
                fields = _load_metadata(file)
                if "storage_data" not in fields:
                    return torch_112.read(fields, files)
                table.add(fields)
            del fields
        with parsing(table.label):
            checkpoint = table.build()
    if sign := _sign_of_another_save(files, names, table):
        notes.report(
            Code.MIXED_SAVES,
            f"In {candidate}, {sign}. A later save may have overwritten files and died, leaving a mix of two steps, "
            "or another program may have damaged them.",
            "Use another checkpoint. A slow copy, or a complete save over an older one, can leave the same signs.",
        )
    if place := table.wrongly_shared_place():
        notes.report(
            Code.MIXED_SAVES,
            f".metadata puts several chunks at byte {place[1]:,} of {place[0]}, so they would all get the same values. "
            "It has been damaged or edited.",
            "Copy .metadata again, or use another checkpoint.",
        )
    if same := twins(table.data_files(), checkpoint):
        notes.report(
            Code.MIXED_SAVES,
            f"{same[0]} and {same[1]} are the same byte for byte, though they should hold different shards. One has "
            "probably been copied over the other.",
            "Copy each rank's files again. Ranks that seeded their shards alike and never trained look the same.",
        )
    if names == [METADATA]:
        if unused := table.unused_files():
            notes.tell(f"Ignored {some(sorted(unused, key=natural))}, which .metadata does not mention.")
    elif absent := _absent_rank_metadata(candidate, files, names):
        checkpoint.problems.append(files.missing(absent))
    return checkpoint


def _metadata_names(candidate: Candidate, files: DcpFiles) -> list[str]:
    per_rank = sorted(filter(_RANK_METADATA.fullmatch, files.places), key=natural)
    names = [METADATA] if METADATA in files.places else per_rank
    if not names:
        raise DamagedError(
            f"{candidate} has .distcp files but no .metadata. That file is hidden, so `cp *`, `scp dir/*` and some "
            "uploads skip it, and only rank 0's node has it: copy it from there. If the job died before writing it, "
            "the tensors' names and positions are lost.",
            Code.INCOMPLETE,
        )
    return names


def _sign_of_another_save(files: DcpFiles, metadata: list[str], table: Table) -> str | None:
    """Each file has right CRCs of its own, so those do not show it."""
    if stale := [name for name in files.places if _is_metadata(name) and name not in metadata]:
        return f"another save has left {some(sorted(stale, key=natural))} beside {metadata[0]}"
    if table.overgrown:
        return f"{some(table.overgrown)} {'is' if len(table.overgrown) == 1 else 'are'} longer than .metadata says"
    # A save writes its metadata last.
    listed = max(files.require(name).written_at or 0 for name in metadata)
    if listed and (newer := table.written_after(listed + _MUCH_NEWER_SECONDS)):
        return f"{some(sorted(newer, key=natural))} changed over half an hour after .metadata"
    return None


def _absent_rank_metadata(candidate: Candidate, files: DcpFiles, present: list[str]) -> list[str]:
    highest = max(rank_of(name) or 0 for name in files.places)
    limits.enforce(highest, limits.RANKS, "ranks", candidate)
    absent = set(range(highest + 1)) - {rank_of(name) or 0 for name in present}
    return [f"__{rank}.metadata" for rank in sorted(absent)]


def _load_metadata(file: File) -> dict[str, Any]:
    file.refuse_lfs_pointer()
    limits.enforce(file.size, limits.METADATA_BYTES, "metadata size", file)
    if file.read(max(0, file.size - 1), 1) != b".":
        raise truncated(file, "it does not end as a pickle does")
    if file.size > _LARGE_METADATA:  # Do not read gigabytes on the strength of a last byte.
        with suppress(Incomplete):
            end_of(file.read(0, 1 << 16))
    fields = scan(file) if file.size > _WORTH_SCANNING else None
    fields = fields or unpickler.load(file.read(0, file.size), file).fields
    if "storage_data" in fields and not isinstance(fields["storage_data"], Items):
        records, fields["storage_data"] = fields["storage_data"], Items()
        for index, info in records.items():
            fields["storage_data"].add(index, info)
    limits.enforce(len(fields["state_dict_metadata"]), limits.TENSORS, "tensors", file)
    return fields


DCP = Format("dcp", _claim, _read)
