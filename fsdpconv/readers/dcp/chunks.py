"""The items inside `.distcp` files."""

from __future__ import annotations

from typing import NamedTuple

from fsdpconv.containers.safetensors_file import SafetensorsFile, open_safetensors
from fsdpconv.containers.torch_file import TorchFile, open_torch_file
from fsdpconv.containers.torch_tensors import is_tensor, plain_tensor
from fsdpconv.errors import DamagedError, UnsupportedError, parsing
from fsdpconv.storage.base import File, Window
from fsdpconv.storage.compressed import Decompressed, zstd
from fsdpconv.tensors.dtypes import DType
from fsdpconv.tensors.lazy import BLOCK, LARGE_BLOCK, WHOLE, LazyTensor, Shape
from fsdpconv.tensors.stored import Blob, Leaf, Stored

_END_OF_ZIP = b"PK\x05\x06"
_END_LENGTH = 22
_DESCRIPTOR = b"PK\x07\x08"
_LONGEST_PREFIX = 16 << 10
_ZIP_OVERHEAD = 16 << 20


def _stale(file: File, name: str, detail: str) -> DamagedError:
    return DamagedError(
        f"{file} does not hold {name} where .metadata puts it ({detail}). The file is corrupt, or stale: left by "
        "another save into the same folder. Copy the whole checkpoint again; otherwise these weights are lost."
    )


def open_item(file: File, offset: int, length: int, transforms: tuple[str, ...], most: int) -> TorchFile:
    """One item, which is a whole torch.save file. `most` bounds what it may decompress to."""
    item: File = Window(file, offset, length)
    for transform in reversed(transforms):
        if transform != "stream.zstd/1":
            raise UnsupportedError(f"{file} was written through the extension {transform!r}; only zstd is supported.")
        item = Decompressed(item, zstd, most + _ZIP_OVERHEAD)
    return open_torch_file(item)


def tensor_in(item: TorchFile, name: str) -> Stored:
    if not is_tensor(item.root):
        raise _stale(item.file, name, "the item is no tensor")
    with parsing(item.file):
        tensor = plain_tensor(item.root, item, name)
    tensor.spot_check()
    assert isinstance(tensor, Stored)  # An Unreadable has raised.
    return tensor


class _Template(NamedTuple):
    """The bytes before a chunk's data, and the view that they describe."""

    prefix: bytes
    view: Stored


class ChunkHeaders:
    """Headers that one checkpoint's chunks share.

    Chunks of one dtype, shape and length nearly always start with the same bytes, so one is parsed and the others
    are compared with it.
    """

    def __init__(self) -> None:
        self.templates: dict[tuple[DType, Shape, int], _Template] = {}
        self.safetensors: dict[tuple[File, int], SafetensorsFile] = {}


class _Item(Leaf):
    """A chunk as .metadata describes it. Its own header is read on first use."""

    __slots__ = ("file", "length", "name", "offset")

    def __init__(self, dtype: DType, shape: Shape, name: str, file: File, offset: int, length: int) -> None:
        super().__init__(dtype, shape)
        self.name, self.file, self.offset, self.length = name, file, offset, length

    def extent(self) -> tuple[File, int, int]:
        return self.file, self.offset, self.offset + self.length

    def fill(self, start: int, out: memoryview) -> None:
        self.stored().fill(start, out)

    def _as_described(self, found: LazyTensor | None) -> Stored:
        if not isinstance(found, Stored):
            raise _stale(self.file, self.name, "there is no such tensor")
        # Megatron describes a layer's matrix as one slice of a stack of layers.
        if found.dtype is not self.dtype or [n for n in found.shape if n != 1] != [n for n in self.shape if n != 1]:
            detail = f"found {found.dtype} {list(found.shape)}, expected {self.dtype} {list(self.shape)}"
            raise _stale(self.file, self.name, detail)
        return found

    def _parse(self, transforms: tuple[str, ...] = ()) -> Stored:
        try:
            item = open_item(self.file, self.offset, self.length, transforms, 2 * self.nbytes)
        except DamagedError as error:
            raise _stale(self.file, self.name, "no whole item lies there") from error
        return self._as_described(tensor_in(item, self.name))


class ZipChunk(_Item):
    """The usual chunk. There can be millions, so it keeps little and does little."""

    __slots__ = ("_data", "_view", "headers")

    def __init__(
        self, dtype: DType, shape: Shape, name: str, file: File, offset: int, length: int, headers: ChunkHeaders
    ) -> None:
        super().__init__(dtype, shape, name, file, offset, length)
        self.headers = headers
        self._view: Stored | None = None
        self._data = -1

    def _resolve(self) -> Stored:
        key = (self.dtype, self.shape, self.length)
        template = self.headers.templates.get(key)
        if template and self._matches(template.prefix):
            self._data = self.offset + len(template.prefix)
            self._view = template.view
            return self._view
        view = self._parse()
        holder, first = view.blob.locate()
        self._data = self.offset + first if isinstance(holder, Window) else -1
        if self._data >= 0 and first <= _LONGEST_PREFIX:
            self.headers.templates[key] = _Template(self.file.read(self.offset, first), view)
        self._view = view
        return view

    def _matches(self, prefix: bytes) -> bool:
        small = self.length <= _LONGEST_PREFIX
        head = bytearray(self.length if small else len(prefix))
        self.file.read_into(self.offset, memoryview(head))
        if not head.startswith(prefix):
            return False
        if small or self.file.remote:
            return not small or head.startswith(_END_OF_ZIP, self.length - _END_LENGTH)
        # An interrupted copy can leave a file of full length that ends in zeros.
        return self.file.read(self.offset + self.length - _END_LENGTH, len(_END_OF_ZIP)) == _END_OF_ZIP

    def spot_check(self) -> None:
        if not self.file.remote and self._view is None:
            self._resolve()

    def block_hint(self) -> int:
        return LARGE_BLOCK if self.file.remote or (self._view and not self._view.contiguous) else BLOCK

    def fill(self, start: int, out: memoryview) -> None:
        view = self._view or self._resolve()
        if view.contiguous and self._data >= 0:
            self.file.read_into(self._data + (view.offset + start) * self.dtype.size, out)
        else:
            self._placed(view, None).fill(start, out)

    def _placed(self, view: Stored, crc: int | None) -> Stored:
        if self._data < 0:
            return view
        return Stored(
            self.dtype, view.shape, Blob(self.file, self._data, view.blob.size, crc), view.offset, view.strides
        )

    def stored(self) -> Stored:
        view = self._view or self._resolve()
        # torch puts the CRC after the data. Where a writer puts it before, it is part of the shared header.
        after = self.file.read(self._data + view.blob.size, 8) if self._data >= 0 else b""
        crc = int.from_bytes(after[4:], "little") or None if after.startswith(_DESCRIPTOR) else view.blob.crc
        return self._placed(view, crc)


class CompressedChunk(_Item):
    __slots__ = ("_view", "transforms")
    transforms: tuple[str, ...]
    _view: Stored

    def block_hint(self) -> int:
        return WHOLE

    def stored(self) -> Stored:
        if not hasattr(self, "_view"):
            self._view = self._parse(self.transforms)
        return self._view


class SafetensorsChunk(_Item):
    """A tensor in the safetensors file that starts at `offset`."""

    __slots__ = ("corner", "headers")
    corner: Shape
    headers: ChunkHeaders

    def spot_check(self) -> None:
        self.stored()

    def extent(self) -> tuple[File, int, int]:
        return self.stored().extent()

    def block_hint(self) -> int:
        return LARGE_BLOCK if self.file.remote else BLOCK

    def stored(self) -> Stored:
        key = (self.file, self.offset)
        if key not in self.headers.safetensors:
            self.headers.safetensors[key] = open_safetensors(self.file, self.offset)
        opened = self.headers.safetensors[key]
        if opened.shard_offsets.get(self.name, self.corner) != self.corner:
            raise _stale(self.file, self.name, "it holds another shard of that tensor")
        return self._as_described(opened.tensors.get(self.name))
