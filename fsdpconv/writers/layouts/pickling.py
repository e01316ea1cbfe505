"""What pickle and torch.save would write, without torch. pickle itself can name a class only by importing it."""

import pickle
from collections.abc import Iterable
from typing import Any

from fsdpconv.tensors.boxes import row_major_strides
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import LazyTensor
from fsdpconv.tensors.stored import storage_key
from fsdpconv.writers.layouts.zip_archive import zip_segments


class Opcodes(bytes):
    """A value that is pickled already."""


def _global(path: str) -> bytes:
    module, _, name = path.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def call(function: str, *arguments: object) -> Opcodes:
    return Opcodes(_global(function) + _Pickler().encode(arguments) + pickle.REDUCE)


def instance(kind: str, state: object) -> Opcodes:
    return Opcodes(_global(kind) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + _Pickler().encode(state) + pickle.BUILD)


def dumps(value: object) -> bytes:
    return _Pickler().dumps(value)


def torch_save(value: object) -> list[bytes | LazyTensor]:
    """The segments of a file, which must be read in order."""
    pickler = _Pickler()
    members: dict[str, bytes | LazyTensor] = {
        "archive/data.pkl": pickler.dumps(value),
        "archive/byteorder": b"little",
        "archive/version": b"3\n",
    }
    return zip_segments(members | {f"archive/data/{key}": tensor for key, tensor in pickler.storages.values()})


class _Pickler:
    def __init__(self) -> None:
        self.storages: dict[object, tuple[int, LazyTensor]] = {}

    def dumps(self, value: object) -> bytes:
        return pickle.PROTO + b"\x02" + self.encode(value) + pickle.STOP

    def encode(self, value: Any) -> bytes:
        if isinstance(value, Opcodes):
            return value
        if isinstance(value, LazyTensor):
            return self._tensor(value)
        if isinstance(value, DType):
            return _global(f"torch.{value.torch}")
        if isinstance(value, dict):
            items = b"".join(self.encode(key) + self.encode(item) for key, item in value.items())
            return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
        if isinstance(value, list):
            return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(self.encode, value)) + pickle.APPENDS
        if isinstance(value, tuple):
            return _tuple(map(self.encode, value))
        if isinstance(value, set):
            return _global("builtins.set") + self.encode((sorted(value, key=repr),)) + pickle.REDUCE
        if isinstance(value, bytes):
            return call("_codecs.encode", value.decode("latin1"), "latin1")
        return pickle.dumps(value, protocol=2)[2:-1]

    def _tensor(self, tensor: LazyTensor) -> bytes:
        key, _ = self.storages.setdefault(storage_key(tensor), (len(self.storages), tensor))  # Ties are kept.
        typed = tensor.dtype.storage
        kind = Opcodes(_global(f"torch.{typed or 'storage.UntypedStorage'}"))
        identity = ("storage", kind, str(key), "cpu", tensor.numel if typed else tensor.nbytes)
        storage = Opcodes(self.encode(identity) + pickle.BINPERSID)
        view = (0, tensor.shape, row_major_strides(tensor.shape), False, call("collections.OrderedDict"))
        if typed:
            return call("torch._utils._rebuild_tensor_v2", storage, *view)
        return call("torch._utils._rebuild_tensor_v3", storage, *view, tensor.dtype)
