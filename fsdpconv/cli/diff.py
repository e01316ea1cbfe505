import math
from collections import defaultdict
from typing import Any

from fsdpconv.api.diff import Comparison, diff
from fsdpconv.checks.comparison import TensorDiff
from fsdpconv.cli.options import JSON, READING, THREADS, Command, Parameter
from fsdpconv.cli.output import say, say_json, say_notes, table
from fsdpconv.cli.progress import progress_bar
from fsdpconv.regexes import regex
from fsdpconv.text import plural, some

_LAYER = regex(r"(.*?\.)?[0-9]+(?=\.)")
_MOST_ROWS = 10
_BAR = 20


def run(*, tensors: bool = False, json: bool = False, **arguments: Any) -> int:
    """Compare two checkpoints of any formats. Exits 1 if they differ.

    \b
    Examples:
      fsdpconv diff checkpoint-500 out
      fsdpconv diff ckpt ckpt --key-a model --key-b ema --atol 1e-3
    """
    with progress_bar("Comparing") as progress:
        result = diff(progress=progress, **arguments)
    if json:
        say_json(result)
    else:
        _render(result, None if tensors else _MOST_ROWS)
    return 0 if result.equal else 1


def _render(result: Comparison, most: int | None) -> None:
    say_notes(result.notes)
    _say_mismatches(result, most)
    changed = sorted((t for t in result.tensors if t.changed_elements), key=lambda t: -(t.relative or 0))
    if changed:
        rows = [(t.name, f"{t.largest:.2e}", f"{t.relative:.2e}") for t in changed[:most]]
        table([("tensor", "largest", "relative"), *rows], right=[1, 2])
        if len(rows) < len(changed):
            say(f"  ... and {len(changed) - len(rows):,} more: --tensors lists all.")
        say()
        _picture(result.tensors)
        say()
    different = sum(tensor.different for tensor in result.tensors)
    if result.equal:
        largest = max((tensor.largest or 0 for tensor in result.tensors), default=0)
        say(f"Equal: {plural(len(result.tensors), 'tensor')}{f', to within {largest:.2e}' if largest else ''}.")
    else:
        unmatched = len(result.only_in_a) + len(result.only_in_b)
        say(f"Different: {different:,} of {len(result.tensors):,} shared tensors; {unmatched:,} on one side only.")


def _say_mismatches(result: Comparison, most: int | None) -> None:
    """Of names, shapes and dtypes."""
    for side, names in (("A", result.only_in_a), ("B", result.only_in_b)):
        if names:
            say(f"Only in {side}: {some(names, most or len(names))}.")
    reshaped = [f"{t.name} {list(t.shape_a)} -> {list(t.shape_b)}" for t in result.tensors if t.shape_a != t.shape_b]
    if reshaped:
        say(f"Shapes differ: {some(reshaped, most or len(reshaped))}.")
    retyped = defaultdict(list)
    for tensor in result.tensors:
        retyped[tensor.dtype_a, tensor.dtype_b].append(tensor.name)
    for (first, second), names in retyped.items():
        if first != second:
            say(f"Dtypes differ, {first} -> {second}: {some(names, 3 if most else len(names))}.")


def _picture(tensors: list[TensorDiff]) -> None:
    """A bar for each layer: the largest relative difference among its tensors."""
    layers = defaultdict(list)
    for tensor in tensors:
        match = _LAYER.match(tensor.name)
        layers[match[0] if match else tensor.name.rpartition(".")[0] or tensor.name].append(tensor)
    worst = {
        name: max((t.relative or 0 for t in members if t.different), default=0) for name, members in layers.items()
    }
    scale = max((value for value in worst.values() if math.isfinite(value)), default=0) or 1
    rows = [
        (
            name,
            f"{sum(t.different for t in layers[name])}/{len(layers[name])}",
            f"{value:.2e}",
            "#" * math.ceil(_BAR * min(value / scale, 1)),
        )
        for name, value in worst.items()
    ]
    table([("layer", "changed", "relative", ""), *rows], right=[1, 2])


COMMAND = Command(
    run,
    (
        Parameter("a", str, "A checkpoint of any format.", "A", True),
        Parameter("b", str, "Another.", "B", True),
        Parameter("key_a", str, "--key for A alone.", "PATH"),
        Parameter("key_b", str, "--key for B alone.", "PATH"),
        Parameter("atol", float, "Absolute tolerance. Default: 0.", "X"),
        Parameter("rtol", float, "Tolerance as a fraction of A's value. Default: 0.", "X"),
        Parameter("tensors", bool, "List every tensor that differs."),
        *READING,
        THREADS,
        JSON,
    ),
)
