"""Any checkpoint as torch tensors, in Python."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from fsdpconv.errors import UnsupportedError
from fsdpconv.job import Job, open_job
from fsdpconv.lora.validate import scales
from fsdpconv.notes import Notes
from fsdpconv.options import ReadOptions, Sources, parse_options
from fsdpconv.parallel import ThreadPool
from fsdpconv.pipeline.finish import Goal
from fsdpconv.pipeline.results import Result
from fsdpconv.pipeline.stages import prepare, verify_source
from fsdpconv.pipeline.validate import compare_replicas, probe_selection
from fsdpconv.pipeline.values import report_values
from fsdpconv.storage.open_files import OpenFiles
from fsdpconv.tensors.fetching import map_fetching, whole
from fsdpconv.tensors.lazy import LazyTensor
from fsdpconv.tensors.stored import files_behind

if TYPE_CHECKING:
    import torch


def _to_torch(name: str, lazy: LazyTensor) -> torch.Tensor:
    import torch

    if not hasattr(torch, lazy.dtype.torch):
        raise UnsupportedError(f"{name} is {lazy.dtype}, which torch {torch.__version__} does not have.")
    # Named, since the caller may be building a model under `torch.device("meta")`.
    tensor = torch.empty(lazy.shape, dtype=getattr(torch, lazy.dtype.torch), device="cpu")
    if lazy.numel:
        lazy.fill_all(tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor


class TensorHandle:
    """One tensor of an open checkpoint. Nothing of it is read until `to_torch`."""

    def __init__(self, name: str, result: Result, job: Job) -> None:
        self._name, self._tensor, self._result, self._job = name, result.tensors[name], result, job

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @property
    def dtype(self) -> str:
        """torch's name for the dtype, such as `bfloat16`."""
        return self._tensor.dtype.torch

    @property
    def nbytes(self) -> int:
        return self._tensor.nbytes

    def to_torch(self) -> torch.Tensor:
        """Read this tensor, and no other, into a new contiguous CPU tensor."""
        # Notes of its own, so that a refusal of this tensor does not stand in the way of the next.
        job = replace(self._job, notes=Notes(self._job.options.policy), reads_weights=True)
        origins = self._result.origins_of(self._name)
        stored = tuple({name: each[name] for name in origins if name in each} for each in self._result.stored)
        alone = replace(self._result, tensors={self._name: self._tensor}, stored=stored)
        compare_replicas(alone, alone.resolved, job)
        tensor = _to_torch(self._name, self._tensor)
        job.open_files.crcs.finish()
        for file in files_behind(self._tensor):
            if not file.remote:  # There it would cost a request for each tensor.
                file.require_unchanged()
        report_values(alone, alone.resolved, job, job.notes)
        job.notes.enforce()
        return tensor

    def __repr__(self) -> str:
        return f"<TensorHandle {self._name}: {self.dtype} {list(self.shape)}>"


class OpenCheckpoint(Mapping[str, TensorHandle]):
    """A read-only mapping from names to lazy tensors. Close it, or use it in a `with` block."""

    def __init__(self, handles: dict[str, TensorHandle], open_files: OpenFiles) -> None:
        self._handles, self._open_files = handles, open_files

    def __getitem__(self, name: str) -> TensorHandle:
        return self._handles[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._handles)

    def __len__(self) -> int:
        return len(self._handles)

    def close(self) -> None:
        self._open_files.close()

    def __enter__(self) -> OpenCheckpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_checkpoint(src: Sources, **reading: Unpack[ReadOptions]) -> OpenCheckpoint:
    """Open a checkpoint of any format as a lazy mapping. It reads metadata and a few samples; a tied head is kept."""
    options, open_files = parse_options(reading), OpenFiles()
    try:
        job = replace(open_job(src, options, open_files, Notes(options.policy)), reads_weights=False)
        result = prepare(job, Goal.STATE_DICT)
        if result.resolved.lora:
            scales(result.resolved.lora, result.kind)  # An unknown alpha is refused now, and not at the first read.
        probe_selection(result, result.resolved, job)
        job.notes.enforce()
        job.begin_checking()
    except BaseException:
        open_files.close()
        raise
    return OpenCheckpoint({name: TensorHandle(name, result, job) for name in result.tensors}, open_files)


def load_state_dict(src: Sources, **reading: Unpack[ReadOptions]) -> dict[str, torch.Tensor]:
    """Read a checkpoint of any format into plain CPU tensors, by dotted name. A tied head is kept."""
    options = parse_options(reading)
    with OpenFiles() as open_files:
        job = open_job(src, options, open_files, Notes(options.policy))
        result = prepare(job, Goal.STATE_DICT)
        tensors = result.tensors
        job.notes.enforce()
        import torch  # noqa: F401 - once here, and not in several threads at a time

        job.begin_checking()
        pool = ThreadPool(None, remote=open_files.has_remote)
        loaded = map_fetching(
            pool, lambda name: _to_torch(name, tensors[name]), list(tensors), lambda name: whole(tensors[name])
        )
        verify_source(result, job)
    return dict(zip(tensors, loaded, strict=True))
