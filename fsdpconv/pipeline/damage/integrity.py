"""Whether the stored bytes are the saved ones: CRCs, and agreement between replicas."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError, Error
from fsdpconv.model import roles
from fsdpconv.notes import Notes
from fsdpconv.parallel import ThreadPool
from fsdpconv.problems import Problem
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.storage.crc import CrcTracker, mismatch
from fsdpconv.tensors.assembled import Assembled
from fsdpconv.tensors.copies import Copies, CopyKind, copies_of
from fsdpconv.tensors.lazy import LazyTensor, Tensors, reachable
from fsdpconv.tensors.stored import Leaf
from fsdpconv.text import plural, rank_list, some


class UnrelatedCopiesError(AmbiguousError):
    """Numbered files that are not one checkpoint."""


def _named_nodes(tensors: Tensors) -> Iterator[tuple[str, LazyTensor]]:
    """Each tensor that the named ones read, once, with the first name that reads it."""
    seen: set[LazyTensor] = set()
    return ((name, node) for name, tensor in tensors.items() for node in reachable([tensor], seen, small_chunks=False))


def check_crcs(tensors: Tensors, crcs: CrcTracker, pool: ThreadPool) -> list[Problem]:
    """Check each storage behind the tensors, replicas too, unless reading their values has done so."""
    leaves: dict[object, Leaf] = {}
    small = reachable(tensors.values(), small_chunks=False)
    checked: set[LazyTensor] = {node for node in small if isinstance(node, Assembled) and node.is_checked()}
    for node in reachable(tensors.values(), checked):
        for _, leaf in copies_of(node):
            if isinstance(leaf, Leaf) and leaf.numel:
                leaves.setdefault(leaf.extent(), leaf)

    def verify(leaf: Leaf) -> None:
        crcs.complete(leaf.stored().blob)
        pool.advance(0)

    pool.map(verify, [leaf for leaf in leaves.values() if not leaf.is_checked()])
    return [Problem(Code.CRC, mismatch(file), tensors=(name,)) for name, file in sorted(crcs.mismatches)]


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
            "training job and save with torch.distributed.checkpoint.",
            Code.MIXED_RANKS,
        )
    if found.copies.kind is CopyKind.REPLICAS and not roles.is_buffer(found.name):
        return DamagedError(
            f"The replicas of {found.name} differ between {found.describe(checkpoint)}, so the files are from "
            "different steps or runs. Use a checkpoint whose files are all from one step; overwritten ones are lost.",
            Code.MIXED_RANKS,
        )
    return None


def compare_copies(
    tensors: Tensors, checkpoint: Checkpoint, notes: Notes, is_parameter: Callable[[str], bool], *, read: bool
) -> None:
    differing = list(disagreements(tensors, read=read))
    for found in differing:
        if error := refusal(found, checkpoint):
            raise error
    if parameters := [found for found in differing if is_parameter(found.name)]:
        notes.report(
            Code.REPLICAS,
            f"The replicas of {some((found.name for found in parameters), 3)} differ between "
            f"{parameters[0].describe(checkpoint)}, though a parameter must be equal on all ranks.",
            "Either its gradients were not synchronised, or the files are from different steps. Use other files.",
            (found.name for found in parameters),
        )
    if drifted := [found for found in differing if not is_parameter(found.name)]:
        notes.report(
            Code.DRIFTED_BUFFER,
            f"{plural(len(drifted), 'plain tensor')} differ{'s' * (len(drifted) == 1)} between ranks, as BatchNorm "
            f"statistics do: {some((found.name for found in drifted), 3)}. "
            f"Took rank {drifted[0].copies.copies[0][0]}'s.",
            tensors=(found.name for found in drifted),
        )
