"""One file for torch.load(weights_only=True). torch.save would want every tensor in memory at once."""

import pickle
from collections.abc import Iterable
from typing import Any

from fsdpconv.codes import Code
from fsdpconv.containers.unpickler import kind_of
from fsdpconv.job import Job
from fsdpconv.pipeline.results import Result
from fsdpconv.readers.checkpoint import KeyPath, dotted, nested
from fsdpconv.tensors.boxes import row_major_strides
from fsdpconv.tensors.dtypes import BY_TORCH, DType
from fsdpconv.tensors.lazy import LazyTensor
from fsdpconv.tensors.stored import storage_key
from fsdpconv.text import some
from fsdpconv.weights import Kind
from fsdpconv.writers.layouts.zip_archive import zip_segments
from fsdpconv.writers.plan import Plan, PlannedFile


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


class _Pickler:
    """Emits opcodes by hand, since pickle can name a function only by importing it."""

    def __init__(self) -> None:
        self.storages: dict[object, tuple[int, LazyTensor]] = {}

    def encode(self, value: Any) -> bytes:
        if isinstance(value, LazyTensor):
            return self._tensor(value)
        if isinstance(value, DType):
            return _global("torch", value.torch)
        if isinstance(value, dict):
            items = b"".join(self.encode(key) + self.encode(item) for key, item in value.items())
            return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
        if isinstance(value, list):
            return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(self.encode, value)) + pickle.APPENDS
        if isinstance(value, tuple):
            return _tuple(map(self.encode, value))
        if isinstance(value, set):
            return _global("builtins", "set") + self.encode((sorted(value, key=repr),)) + pickle.REDUCE
        if isinstance(value, bytes):
            return _global("_codecs", "encode") + self.encode((value.decode("latin1"), "latin1")) + pickle.REDUCE
        return pickle.dumps(value, protocol=2)[2:-1]

    def _tensor(self, tensor: LazyTensor) -> bytes:
        key, _ = self.storages.setdefault(storage_key(tensor), (len(self.storages), tensor))  # Ties are kept.
        typed = tensor.dtype.storage
        kind = _global("torch", typed) if typed else _global("torch.storage", "UntypedStorage")
        length = tensor.numel if typed else tensor.nbytes
        storage = (
            _tuple([self.encode("storage"), kind, *map(self.encode, (str(key), "cpu", length))]) + pickle.BINPERSID
        )
        view = map(self.encode, (0, tensor.shape, row_major_strides(tensor.shape), False))
        hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
        arguments = _tuple([storage, *view, hooks, b"" if typed else self.encode(tensor.dtype)])
        return _global("torch._utils", f"_rebuild_tensor_v{2 if typed else 3}") + arguments + pickle.REDUCE


def plan_torch_file(name: str, result: Result, job: Job) -> Plan:
    tree = _nested(result, job) if result.kind is Kind.TRAINING_STATE else result.tensors
    pickler = _Pickler()
    members: dict[str, bytes | LazyTensor] = {
        "archive/data.pkl": pickle.PROTO + b"\x02" + pickler.encode(tree) + pickle.STOP,
        "archive/byteorder": b"little",
        "archive/version": b"3\n",
    }
    for key, tensor in pickler.storages.values():
        members[f"archive/data/{key}"] = tensor
    return Plan([PlannedFile(name, zip_segments(members), result.tensors, in_order=True)])


def _nested(result: Result, job: Job) -> Any:
    """The sub-tree as it was saved, with its other values."""
    paths = {dotted(path): path for path in job.selection.tensors}
    foreign: list[str] = []
    leaves: dict[KeyPath, Any] = {paths.get(name, (name,)): tensor for name, tensor in result.tensors.items()}
    for path, value in job.selection.values.items():
        leaves[path] = _loadable(value.load(), dotted(path), foreign)
    if foreign:
        job.notes.report(
            Code.OUTSIDE_MODEL, f"Wrote None for objects that weights_only=True cannot load: {some(foreign)}."
        )
    return nested(leaves)


def _loadable_key(key: Any, name: str, foreign: list[str]) -> Any:
    """weights_only=True knows no frozenset, and a set cannot be a key."""
    if isinstance(key, tuple):
        return tuple(_loadable_key(item, name, foreign) for item in key)
    if isinstance(key, frozenset):
        foreign.append(f"{name} (frozenset)")
        return None
    return _loadable(key, name, foreign)


def _loadable(value: Any, name: str, foreign: list[str]) -> Any:
    if isinstance(value, dict):
        return {_loadable_key(key, name, foreign): _loadable(item, name, foreign) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return {_loadable_key(item, name, foreign) for item in value}
    if isinstance(value, list | tuple):
        return type(value)(_loadable(item, name, foreign) for item in value)
    if value is None or isinstance(value, LazyTensor | int | float | str | bytes):
        return value
    if isinstance(value, type) and kind_of(value) in BY_TORCH:
        return BY_TORCH[kind_of(value)]
    foreign.append(f"{name} ({kind_of(value) or type(value).__name__})")
    return None
