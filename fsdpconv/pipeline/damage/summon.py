"""The damage that generate() does inside FSDP1's summon_full_params.

On leaving the context, rank r >= 1 of a nested unit shards its own shard again and writes the result over the
shard's start. With W ranks, shards of S elements and c = ceil(S / W), shard[:c] then equals shard[r * c:(r + 1) * c].
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from fsdpconv.codes import Code
from fsdpconv.flat.cutting import ALIGNMENTS
from fsdpconv.model import roles
from fsdpconv.names.templates import folded
from fsdpconv.problems import Problem
from fsdpconv.regexes import regex
from fsdpconv.tensors.lazy import LARGE_BLOCK, LazyTensor, Tensors
from fsdpconv.text import natural, some

_PLAUSIBLE_WORLDS = (*range(2, 17), *range(20, 65, 4), *range(72, 257, 8), 384, 512, 768, 1024, 2048, 4096)
# The most ranks first: their probes lie nearest the start, so a compressed file is gone through once.
_USUAL_WORLDS = (64, 32, 16, 8, 4, 2)
_WINDOW = 256
_UNSIGNED = {2: "H", 4: "I", 8: "Q"}
_MOST_RANKS_PROBED = 8
_MOST_BLOCKS_PROBED = 4
_LEAST_VARIETY = 8
_BLOCK = regex(r".*?\.[0-9]+(?=\.)")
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

    def read(self, start: int, count: int) -> list[int | None]:
        """The bits of some elements, and None for those that are not known."""
        bits: list[int | None] = [None] * count
        for index in range(bisect_right(self.starts, start) - 1, bisect_right(self.starts, start + count - 1)):
            first, tensor = self.starts[index], self._tensors[index]
            low, high = max(first, start), min(first + tensor.numel, start + count)
            if low < high:
                data = memoryview(tensor.read(low - first, high - low))
                bits[low - start : high - start] = data.cast(_UNSIGNED[tensor.dtype.size])  # type: ignore[call-overload]
        return bits

    def repeated(self, start: int, shift: int, count: int) -> set[int] | None:
        """The values from `start` on, if those `shift` elements further on are the same."""
        values = set()
        for one, other in zip(self.read(start, count), self.read(start + shift, count), strict=True):
            if one is not None and other is not None:
                if one != other:
                    return None
                values.add(one)
        return values


def _shows_pattern(flat: _Flat, world: int) -> bool:
    length = -(-flat.numel // world)
    copied, variety = -(-length // world), set[int]()
    for rank in range(1, min(world, _MOST_RANKS_PROBED + 1)):
        count = min(copied, length - rank * copied)
        if count <= 0:
            continue
        width = min(count, _WINDOW)
        for offset in sorted({0, (count - width) // 2, count - width}):
            values = flat.repeated(rank * length + offset, rank * copied, width)
            if values is None:
                return False
            variety |= values
    # Constant runs, such as fresh norms and biases, equal each other at any distance. Identical experts or rows make
    # a pattern too, but on rank 0 as well, which the damage spares.
    return len(variety) >= _LEAST_VARIETY and len(flat.repeated(0, copied, min(copied, _WINDOW)) or ()) <= 1


def problem(worlds: dict[str, int]) -> Problem:
    """`worlds` has the units that show the pattern, each with its number of ranks."""
    world = next(iter(worlds.values()))
    return Problem(
        Code.SUMMON,
        f"In {some(worlds, 2)}, ranks 1 to {world - 1} of {world} each overwrote the start of their shard with a later "
        "part of it. That is what generate() inside FSDP.summon_full_params does on leaving the context.",
        "The overwritten values are lost: use a checkpoint from before that call, and pass writeback=False to prevent "
        "it.",
        tuple(worlds),
    )


def block_of(name: str) -> str:
    """The layer that a tensor is in, or else its own name."""
    match = _BLOCK.match(name)
    return match[0] if match else name


def in_flat(flat: LazyTensor, shards: int) -> bool:
    return shards > 1 and flat.dtype.castable and _shows_pattern(_Flat([flat], 1), shards)


def _conventional(name: str) -> tuple[int, bool, str]:
    order = _CONVENTION + _CONVENTION_TAIL
    place = next((n for n, module in enumerate(order) if f".{module}." in name), len(order))
    return place, not name.endswith("weight"), natural(name)


def in_named(
    tensors: Tensors, in_model_order: Callable[[list[str]], list[str]], ranks: int | None, *, everywhere: bool
) -> Iterator[tuple[str, int]]:
    """Each damaged unit, with its number of ranks.

    Each block is put back in flat order: the model's, the stored one, and the usual one. The call damages every nested
    unit, so unless `everywhere`, a few blocks stand for all.
    """
    blocks: dict[str, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.dtype.castable and tensor.numel and (match := _BLOCK.match(name)) and not roles.is_buffer(name):
            blocks[match[0]].append(name)
    # Hybrid sharding shards over a divisor of the ranks, and DCP may have been resharded since.
    divisors = [n for n in range(2, min(ranks or 0, 1 << 14) + 1) if ranks and ranks % n == 0][::-1]
    chosen, worlds = sorted(blocks, key=natural), list(dict.fromkeys([*divisors, *_PLAUSIBLE_WORLDS]))
    is_costly = bool(chosen) and tensors[blocks[chosen[0]][0]].block_hint() >= LARGE_BLOCK
    if not everywhere and is_costly:  # Each probe is a request, or has a file decompressed.
        chosen, worlds = chosen[:1], divisors or list(_USUAL_WORLDS)
    elif not everywhere:
        firsts, lasts = ({folded(block): block for block in order} for order in (chosen[::-1], chosen))
        chosen = list(dict.fromkeys([*firsts.values(), *lasts.values()]))[:_MOST_BLOCKS_PROBED]
    for block in chosen:
        names = blocks[block]
        orders = [in_model_order(names), names, sorted(names, key=_conventional)]
        if world := _find_world(tensors, orders, worlds):
            yield block, world
        elif ranks and ranks > 1 and len(names) < 64 and (everywhere or not is_costly):
            # A size-based policy wraps the block's children instead.
            children = {name.rsplit(".", up)[0] for name in names for up in (1, 2)}
            for child in sorted(child for child in children if len(child) > len(block)):
                if _find_world(tensors, [[n for n in orders[0] if n.startswith(f"{child}.")]], [ranks]):
                    yield child, ranks


def _find_world(tensors: Tensors, orders: list[list[str]], worlds: Iterable[int]) -> int | None:
    flats = {}
    for order in orders:
        if len({tensors[name].dtype for name in order}) == 1:
            for alignment in ALIGNMENTS[:3]:
                flat = _Flat([tensors[name] for name in order], alignment)
                flats[*order, *flat.starts] = flat
    return next((world for world in worlds for flat in flats.values() if _shows_pattern(flat, world)), None)
