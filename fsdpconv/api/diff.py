"""diff."""

from dataclasses import dataclass, replace
from typing import Unpack

from fsdpconv.api.options import ReadOptions, check_threads, parse_options
from fsdpconv.api.prepare import prepare, with_dtype
from fsdpconv.api.source import Source
from fsdpconv.checks.comparison import TensorDiff, compare
from fsdpconv.errors import UsageError
from fsdpconv.model import roles
from fsdpconv.notes import Notes
from fsdpconv.parallel import Progress, ThreadPool
from fsdpconv.storage.open_files import OpenFiles, PathLike
from fsdpconv.tensors.lazy import Tensors, same_bytes
from fsdpconv.text import natural
from fsdpconv.transforms import ties
from fsdpconv.transforms.lora.split import has_adapters


@dataclass(frozen=True)
class Comparison:
    a: str
    b: str
    equal: bool
    only_in_a: list[str]
    only_in_b: list[str]
    tensors: list[TensorDiff]
    """Every tensor that both have, equal or not."""
    notes: list[str]
    warnings: list[str]


def diff(
    a: PathLike,
    b: PathLike,
    *,
    key_a: str | None = None,
    key_b: str | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    threads: int | None = None,
    progress: Progress | None = None,
    **reading: Unpack[ReadOptions],
) -> Comparison:
    """Compare two checkpoints of any formats, as `fsdpconv diff` does.

    Two elements agree if |a - b| <= atol + rtol * |a|.
    """
    options, notes = parse_options(reading), Notes()
    check_threads(threads)
    if not (atol >= 0 and rtol >= 0):
        raise UsageError("--atol and --rtol cannot be negative.")
    with OpenFiles() as open_files:
        sources = [
            Source(path, replace(options, key=key or options.key), open_files, notes)
            for path, key in ((a, key_a), (b, key_b))
        ]
        first, second = _tensors(*sources), _tensors(*sources[::-1])
        first, second = _with_tied_head(first, sources[0], second), _with_tied_head(second, sources[1], first)
        shared = sorted(first.keys() & second.keys(), key=natural)
        pool = ThreadPool(threads, progress, remote=open_files.has_remote)
        pool.expect(sum(first[name].nbytes for name in shared))
        tensors = pool.map(lambda name: compare(name, first[name], second[name], atol, rtol, pool), shared)
        open_files.require_unchanged()
    only_a, only_b = (
        sorted(one.keys() - other.keys(), key=natural) for one, other in ((first, second), (second, first))
    )
    equal = not (only_a or only_b or any(tensor.different for tensor in tensors))
    labels = [str(source.candidate) for source in sources]
    return Comparison(labels[0], labels[1], equal, only_a, only_b, tensors, notes.decisions, notes.warnings)


def _tensors(source: Source, other: Source) -> Tensors:
    """A conversion carries the config that its source lacked, and both sides need the same names."""
    if not has_adapters(source.tensors) and has_adapters(other.tensors):  # The LoRA options are meant for the other.
        source.options = replace(source.options, lora="auto", lora_alpha=None, lora_config=None)
    return with_dtype(prepare(source, naming_config=other.config).tensors, source)


def _with_tied_head(tensors: Tensors, source: Source, other: Tensors) -> Tensors:
    """A head that this side dropped as tied is its embedding."""
    for head in [name for name in other if name not in tensors and roles.is_head(name)]:
        embedding = roles.main_embedding(other)
        if source.config.ties_head if source.config else embedding and same_bytes(other[head], other[embedding]):
            tensors = ties.with_head(tensors, head)
    return tensors
