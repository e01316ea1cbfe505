"""The damage that generate() does inside FSDP1's summon_full_params.

On leaving the context, rank r >= 1 of a nested unit shards its own shard again and writes the result over the
shard's start. With W ranks, shards of S elements and c = ceil(S / W), shard[:c] then equals shard[r * c:(r + 1) * c].
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fsdpconv.checks.finding import Finding
from fsdpconv.flat.cutting import ALIGNMENTS
from fsdpconv.model import roles
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.numeric import Array
from fsdpconv.text import natural

_PLAUSIBLE_WORLDS = (*range(2, 17), *range(20, 65, 4), *range(72, 257, 8), 384, 512, 768, 1024, 2048, 4096)
_WINDOW = 256
_MOST_RANKS_PROBED = 8
_LEAST_VARIETY = 8
_BLOCK = re.compile(r".*?\.[0-9]+(?=\.)")
# The usual order of a decoder block's modules, for files that have sorted their tensors.
_CONVENTION = (
    "ln_1",
    "q_proj",
    "k_proj",
    "v_proj",
    "qkv_proj",
    "c_attn",
    "o_proj",
    "attn.c_proj",
    "q_norm",
    "k_norm",
    "ln_2",
)
_CONVENTION_TAIL = (
    "gate_proj",
    "up_proj",
    "c_fc",
    "down_proj",
    "mlp.c_proj",
    "input_layernorm",
    "post_attention_layernorm",
)


class _Flat:
    """Parameters laid end to end as FSDP does. Alignment gaps and padding have no known value."""

    def __init__(self, tensors: Sequence[LazyTensor], alignment: int) -> None:
        self._tensors, self.starts, self.numel = tensors, [], 0
        for tensor in tensors:
            self.starts.append(self.numel + -self.numel % alignment)
            self.numel = self.starts[-1] + tensor.numel

    def read(self, start: int, count: int) -> tuple[Array, Array]:
        """The bits of some elements, and which of them are known."""
        bits, known = np.zeros(count, f"<u{self._tensors[0].dtype.size}"), np.zeros(count, bool)
        for index in range(bisect_right(self.starts, start) - 1, bisect_right(self.starts, start + count - 1)):
            first, tensor = self.starts[index], self._tensors[index]
            low, high = max(first, start), min(first + tensor.numel, start + count)
            if low < high:
                bits[low - start : high - start] = np.frombuffer(tensor.read(low - first, high - low), bits.dtype)
                known[low - start : high - start] = True
        return bits, known


def _shows_pattern(flat: _Flat, world: int) -> bool:
    length = -(-flat.numel // world)
    copied, variety = -(-length // world), set()
    for rank in range(1, min(world, _MOST_RANKS_PROBED + 1)):
        count = min(copied, length - rank * copied)
        if count <= 0:
            continue
        width = min(count, _WINDOW)
        for offset in sorted({0, (count - width) // 2, count - width}):
            (head, head_known), (source, source_known) = (
                flat.read(rank * length + offset + shift, width) for shift in (0, rank * copied)
            )
            known = head_known & source_known
            if (head != source)[known].any():
                return False
            variety.update(head[known].tolist())
    # Constant runs, such as fresh norms and biases, equal each other at any distance.
    return len(variety) >= _LEAST_VARIETY and not _repeats_anyway(flat, length, copied)


def _repeats_anyway(flat: _Flat, length: int, copied: int) -> bool:
    """Identical experts or rows make a pattern too, but on rank 0 as well, which the damage spares."""
    width = min(copied, _WINDOW)
    (head, known), (other, other_known) = flat.read(0, width), flat.read(copied, width)
    known &= other_known
    return bool((head == other)[known].all()) and len(set(head[known].tolist())) > 1


def _finding(unit: str, world: int) -> Finding:
    return Finding(
        "damage",
        "summon-full-params",
        unit,
        f"Ranks 1 to {world - 1} of {world} each overwrote the start of their shard with a later part of it. That "
        "is what generate() inside FSDP.summon_full_params does on leaving the context. The overwritten values are "
        "lost: use a checkpoint from before that call, and pass writeback=False to prevent it.",
    )


def _worlds(ranks: int | None) -> Iterable[int]:
    """Hybrid sharding shards over a divisor of the ranks, and DCP may have been resharded since."""
    likely = [n for n in range(2, min(ranks or 0, 1 << 14) + 1) if ranks and ranks % n == 0][::-1]
    return dict.fromkeys([*likely, *_PLAUSIBLE_WORLDS])


def check_flat(name: str, flat: LazyTensor, shards: int) -> Iterator[Finding]:
    if shards > 1 and flat.dtype.castable and _shows_pattern(_Flat([flat], 1), shards):
        yield _finding(name, shards)


def _conventional(name: str) -> tuple[int, bool, list[str]]:
    order = _CONVENTION + _CONVENTION_TAIL
    place = next((n for n, module in enumerate(order) if f".{module}." in name), len(order))
    return place, not name.endswith("weight"), natural(name)


def check_named(tensors: Tensors, known_order: Sequence[str], ranks: int | None) -> Iterator[Finding]:
    """Put each block back in flat order, by the model's order if known, the stored one, and the usual one."""
    places = {name: n for n, name in enumerate(known_order)}
    blocks: dict[str, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.dtype.castable and tensor.numel and not roles.is_buffer(name) and (match := _BLOCK.match(name)):
            blocks[match[0]].append(name)
    for block, names in blocks.items():
        orders = [
            sorted(names, key=lambda name: places.get(name, len(places))),
            names,
            sorted(names, key=_conventional),
        ]
        if world := _find_world(tensors, orders, _worlds(ranks)):
            yield _finding(block, world)
        elif ranks and ranks > 1 and len(names) < 64:
            # A size-based policy wraps the block's children instead.
            children = {name.rsplit(".", up)[0] for name in names for up in (1, 2)}
            for child in sorted(child for child in children if len(child) > len(block)):
                if _find_world(tensors, [[n for n in orders[0] if n.startswith(f"{child}.")]], [ranks]):
                    yield _finding(child, ranks)


def _find_world(tensors: Tensors, orders: list[list[str]], worlds: Iterable[int]) -> int | None:
    flats = {}
    for order in orders:
        if len({tensors[name].dtype for name in order}) == 1:
            for alignment in ALIGNMENTS[:3]:
                flat = _Flat([tensors[name] for name in order], alignment)
                flats[*order, *flat.starts] = flat
    return next((world for world in worlds for flat in flats.values() if _shows_pattern(flat, world)), None)
