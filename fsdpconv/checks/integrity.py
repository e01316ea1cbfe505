"""Whether the stored bytes are the saved ones: CRCs, and agreement between replicas."""

from collections.abc import Iterator
from typing import NamedTuple

from fsdpconv.checks.finding import Finding
from fsdpconv.errors import AmbiguousError, DamagedError, Error
from fsdpconv.model import roles
from fsdpconv.notes import Notes
from fsdpconv.parallel import ThreadPool
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.format import Candidate
from fsdpconv.storage.crc import Ledger, mismatch
from fsdpconv.tensors.copies import Copies, CopyKind, copies_of
from fsdpconv.tensors.lazy import LazyTensor, Tensors, reachable
from fsdpconv.tensors.stored import Leaf
from fsdpconv.text import plural, rank_list, some

_MUCH_NEWER_SECONDS = 1800


class UnrelatedCopiesError(AmbiguousError):
    """Numbered files that are not one checkpoint."""


def _named_nodes(tensors: Tensors) -> Iterator[tuple[str, LazyTensor]]:
    """Each tensor that the named ones read, once, with the first name that reads it."""
    seen: set[LazyTensor] = set()
    return ((name, node) for name, tensor in tensors.items() for node in reachable([tensor], seen, crumbs=False))


def check_crcs(tensors: Tensors, ledger: Ledger, pool: ThreadPool) -> list[Finding]:
    """Check each storage behind the tensors, replicas too, unless reading their values has done so."""
    leaves: dict[object, Leaf] = {}
    for node in reachable(tensors.values()):
        for _, leaf in copies_of(node):
            if isinstance(leaf, Leaf) and leaf.numel:
                leaves.setdefault(leaf.extent(), leaf)

    def verify(leaf: Leaf) -> None:
        ledger.complete(leaf.stored().blob)
        pool.advance(0)

    pool.map(verify, [leaf for leaf in leaves.values() if not leaf.is_settled()])
    return [Finding("damage", "crc", name, mismatch(file)) for name, file in sorted(ledger.mismatches)]


def stale_metadata(candidate: Candidate) -> str | None:
    """A save writes .metadata last. Files that are much newer may be a later save's, with right CRCs of their own."""
    written = {place.name: place.open().written_at for place in candidate.files} if candidate.whole_folder else {}
    listed = written.get(".metadata")
    newer = [name for name, time in written.items() if listed and time and time > listed + _MUCH_NEWER_SECONDS]
    if not newer:
        return None
    return (
        f"{some(sorted(newer))} in {candidate} changed over half an hour after .metadata. Unless a slow copy did "
        "that, a later save overwrote them and died, and the weights are a mix of two steps."
    )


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
