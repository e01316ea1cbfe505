"""Streams one file for torch.load(weights_only=True). torch.save would want every tensor in memory at once."""

import pickle
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fsdpconv.parallel import ThreadPool
from fsdpconv.tensors.boxes import row_major_strides
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import LazyTensor
from fsdpconv.tensors.stored import Stored

_ALIGNMENT = 64  # As torch aligns storages, so that mmap=True works.
_LOCAL_HEADER, _ZIP64_FIELD = 30, 20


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
        identity = (tensor.blob, tensor.view) if isinstance(tensor, Stored) else tensor  # Tied weights stay tied.
        key, _ = self.storages.setdefault(identity, (len(self.storages), tensor))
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


def write_torch_file(tree: Any, path: Path, workers: ThreadPool) -> None:
    """`tree` holds built-in containers and scalars, dtypes and lazy tensors."""
    pickler = _Pickler()
    data = pickle.PROTO + b"\x02" + pickler.encode(tree) + pickle.STOP
    workers.expect(sum(tensor.nbytes for _, tensor in pickler.storages.values()))
    with open(path, "xb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, contents in (("data.pkl", data), ("byteorder", b"little"), ("version", b"3\n")):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), contents)
        for key, tensor in pickler.storages.values():
            info = zipfile.ZipInfo(f"archive/data/{key}")
            padding = -(file.tell() + _LOCAL_HEADER + len(info.filename) + 4 + _ZIP64_FIELD) % _ALIGNMENT
            info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as entry:
                for start, count in tensor.spans():
                    workers.advance(entry.write(tensor.read(start, count)))
