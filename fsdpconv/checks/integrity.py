"""Whether the stored bytes are the saved ones: CRCs, and agreement between replicas."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from fsdpconv.checks.finding import Finding
from fsdpconv.errors import AmbiguousError, DamagedError, Error
from fsdpconv.model import roles
from fsdpconv.notes import Notes
from fsdpconv.parallel import ThreadPool
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.tensors.copies import Copies, CopyKind, copies_of
from fsdpconv.tensors.lazy import BLOCK, LARGE_BLOCK, LazyTensor, Tensors, reachable
from fsdpconv.tensors.stored import Blob, Leaf
from fsdpconv.text import plural, rank_list, some


class UnrelatedCopiesError(AmbiguousError):
    """Numbered files that are not one checkpoint."""


def _named_nodes(tensors: Tensors) -> Iterator[tuple[str, LazyTensor]]:
    """Each tensor that the named ones read, once, with the first name that reads it."""
    seen: set[LazyTensor] = set()
    return ((name, node) for name, tensor in tensors.items() for node in reachable([tensor], seen))


class CrcReport(NamedTuple):
    findings: list[Finding]
    without_crc: int


def check_crcs(tensors: Tensors, pool: ThreadPool) -> CrcReport:
    """Check each storage behind the tensors, replicas too."""
    seen: set[tuple[object, ...]] = set()
    leaves = []
    for name, node in _named_nodes(tensors):
        for _, leaf in copies_of(node):
            if isinstance(leaf, Leaf) and leaf.numel and leaf.extent() not in seen:
                seen.add(leaf.extent())
                leaves.append((name, leaf))
    pool.expect(sum(leaf.nbytes for _, leaf in leaves))

    def verify(task: tuple[str, Leaf]) -> tuple[str, Blob, bool]:
        blob = task[1].stored().blob
        sound = blob.crc is None or _crc(blob, pool) == blob.crc
        pool.advance(task[1].nbytes)
        return task[0], blob, sound

    results = pool.map(verify, leaves)
    findings = [
        Finding(
            "damage",
            "crc",
            name,
            f"Its bytes in {blob.file} do not match the CRC that was saved with them: the file was corrupted on disk "
            "or in a copy. Copy it again from the original.",
        )
        for name, blob, sound in results
        if not sound
    ]
    without = sum(blob.crc is None for _, blob, _ in results)
    return CrcReport(findings, without)


def _crc(blob: Blob, pool: ThreadPool) -> int:
    file, first = blob.locate()
    buffer, crc = memoryview(bytearray(min(blob.size, LARGE_BLOCK if file.remote else BLOCK))), 0
    for offset in range(0, blob.size, len(buffer)):
        block = buffer[: blob.size - offset]
        file.read_into(first + offset, block)
        crc = zlib.crc32(block, crc)
        pool.advance(0)
    return crc


class Disagreement(NamedTuple):
    name: str
    copies: Copies
    ranks: list[int]

    def describe(self, checkpoint: Checkpoint) -> str:
        files = [checkpoint.rank_files[rank] for rank in self.ranks if rank in checkpoint.rank_files]
        where = f" ({some(files, 2)})" if files else ""
        return f"rank {self.copies.copies[0][0]} and {rank_list(self.ranks)}{where}"


def disagreements(tensors: Tensors, *, read: bool) -> Iterator[Disagreement]:
    for name, node in _named_nodes(tensors):
        if isinstance(node, Copies) and (ranks := node.dissenters(read=read)):
            yield Disagreement(name, node, ranks)


def refusal(found: Disagreement, checkpoint: Checkpoint) -> Error | None:
    """Why copies that differ so cannot be converted; None where the first may stand for all."""
    shapes_differ = len({copy.shape for _, copy in found.copies.copies}) > 1
    is_moment = found.name.endswith(("exp_avg", "exp_avg_sq", "momentum_buffer"))
    if found.copies.kind is CopyKind.UNKNOWN or shapes_differ or is_moment:
        return UnrelatedCopiesError(
            f"{found.name} differs between {some(checkpoint.rank_files.values(), 8)}, and nothing in them says why. If "
            "they are epochs or whole copies, pass the one that you want as SRC. If they are bare shards (to_local(), "
            "use_orig_params fragments, a local optimizer state), their positions were not saved: load them in the "
            "training job and save with torch.distributed.checkpoint."
        )
    if found.copies.kind is CopyKind.REPLICAS and not roles.is_buffer(found.name):
        return DamagedError(
            f"The replicas of {found.name} differ between {found.describe(checkpoint)}, so the files are from "
            "different steps or runs. Use a checkpoint whose files are all from one step; overwritten ones are lost."
        )
    return None


def require_agreeing_copies(tensors: Tensors, checkpoint: Checkpoint, notes: Notes, *, read: bool) -> None:
    drifted = []
    for found in disagreements(tensors, read=read):
        if error := refusal(found, checkpoint):
            raise error
        drifted.append(found)
    if drifted:
        kept = drifted[0].copies.copies[0][0]
        notes.warn(
            f"{plural(len(drifted), 'plain tensor')} differ{'s' * (len(drifted) == 1)} between ranks, as BatchNorm "
            f"statistics do: {some((found.name for found in drifted), 3)}. Took rank {kept}'s."
        )


def check_copies(tensors: Tensors, checkpoint: Checkpoint) -> Iterator[Finding]:
    for found in disagreements(tensors, read=True):
        if error := refusal(found, checkpoint):
            yield Finding("damage", "replicas", found.name, str(error))
        elif roles.is_parameter(found.name):
            message = (
                f"Its replicas differ between {found.describe(checkpoint)}. Parameters must be equal: "
                "either its gradients were not synchronised, or the files are from different steps."
            )
            yield Finding("damage", "replicas", found.name, message)
        else:
            message = f"It differs between {found.describe(checkpoint)}, as buffers may. A conversion takes the first."
            yield Finding("note", "drifted-buffer", found.name, message)
