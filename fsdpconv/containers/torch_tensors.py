"""Tensors from the records of torch's rebuild functions."""

from typing import Any

from fsdpconv import limits
from fsdpconv.containers.torch_file import TorchFile
from fsdpconv.containers.unpickler import Record, fields_of, kind_of
from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.tensors.dtypes import BY_STORAGE, BY_TORCH, U8, DType
from fsdpconv.tensors.lazy import LazyTensor, Shape, Unreadable
from fsdpconv.tensors.stored import Stored

_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
# The last is how a tensor of XLA, or another device without storages, is saved: as its copy on the CPU.
_AROUND_A_TENSOR = ("_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor")
_TRANSPARENT = ("Tensor", "Parameter", "Buffer", "FlatParameter", "FlatParam")
_DISTRIBUTED = ("DTensor", "ShardedTensor")
# Subclasses that keep the trained weight, unchanged, in one attribute.
_TRAINING_WRAPPERS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "WeightWithDelayedFloat8CastTensor": "_tensor",
    "WeightWithStaticFloat8CastTensor": "_tensor",
    "TrainingWeightWrapperBaseTensor": "_data",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
    "ScaledGroupedMMTensor": "_data",
    "Int8MixedPrecisionTrainingLinearWeight": "_data",
    "AsyncCollectiveTensor": "elem",
}


def naturals(numbers: Any) -> Shape:
    """A shape, offsets or strides, checked."""
    if len(numbers) > limits.DIMENSIONS or not all(type(n) is int and 0 <= n < 1 << 63 for n in numbers):
        raise ValueError("a shape or offset is not a short list of whole numbers")
    return tuple(numbers)


def is_tensor(value: Any) -> bool:
    if not isinstance(value, Record):
        return False
    return value.kind == "ShardedTensor" or (value.kind.startswith("_rebuild") and value.module.startswith("torch"))


def unwrap(record: Record) -> Record:
    """The record inside any parameter, attribute or training wrapper."""
    for _ in range(limits.NESTING):
        kind, inner = subclass_of(record), None
        if record.kind in _AROUND_A_TENSOR:
            inner = record.args[0]
        elif kind in _TRAINING_WRAPPERS:
            inner = fields_of(record.args[3])[_TRAINING_WRAPPERS[kind]]
        elif kind in _TRANSPARENT:
            inner = record.args[0](*record.args[2])  # Calls a Record class, which only keeps its arguments.
        if not isinstance(inner, Record):
            return record
        record = inner
    raise ValueError("a tensor is wrapped past the limit on nesting")


def subclass_of(record: Record) -> str:
    if record.kind in ("_rebuild_from_type", "_rebuild_from_type_v2"):
        return kind_of(record.args[1])
    return record.kind if record.kind in _DISTRIBUTED else ""


def dtype_named(value: Any, name: str) -> DType:
    if (kind := kind_of(value)) not in BY_TORCH:
        raise UnsupportedError(f"{name} has the dtype {kind!r}, which is not supported. Use --exclude.")
    return BY_TORCH[kind]


def plain_tensor(record: Record, source: TorchFile, name: str) -> LazyTensor:
    """A view of one storage, or an Unreadable that says what the record is instead."""
    record = unwrap(record)
    try:
        return _stored(record, source, name)
    except UnsupportedError as error:
        return Unreadable(U8, (1,), error)


def _stored(record: Record, source: TorchFile, name: str) -> LazyTensor:
    if "meta_tensor" in record.kind:
        raise UnsupportedError(
            f"{name} in {source.file} is on the meta device, so its values were never saved. "
            "Save from a rank that holds the weights."
        )
    if record.kind not in _PLAIN:
        raise unsupported(subclass_of(record) or record.kind.removeprefix("_rebuild_"), name, source)
    storage, offset, shape, strides = record.args[:4]
    extras = record.args[6:]
    if record.kind == "_rebuild_tensor_v3":
        dtype, extras = dtype_named(extras[0], name), extras[1:]
    else:
        dtype = BY_STORAGE[kind_of(storage.args[1])]
    if extras and extras[0] and any(extras[0].values()):
        raise unsupported("lazily conjugated or negated view", name, source)
    if len(storage.args) > 5 and storage.args[5]:
        offset += storage.args[5][1]  # Storages could be views before torch 0.4.
    shape, strides, (offset,) = naturals(shape), naturals(strides), naturals([offset])
    tensor = Stored(dtype, shape, source.blob(str.__str__(storage.args[2])), offset, strides)
    tensor.blob.name = tensor.blob.name or name
    if tensor.bytes_needed > tensor.blob.size:
        return Unreadable(dtype, shape, _freed(tensor, name, source))
    if tensor.nbytes > tensor.blob.size:
        source.expanded_bytes += tensor.nbytes
        limits.enforce(source.expanded_bytes, limits.EXPANDED_BYTES, "bytes in expanded views", source.file)
    return tensor


def unsupported(kind: str, name: str, source: TorchFile) -> UnsupportedError:
    return UnsupportedError(
        f"{name} in {source.file} is a {kind}, whose values only its own code can compute. Nothing is lost: "
        "turn it into a plain tensor where that code is installed and save again, or leave it out with --exclude."
    )


def _freed(tensor: Stored, name: str, source: TorchFile) -> DamagedError:
    return DamagedError(
        f"{name} in {source.file} points into freed storage: it needs {tensor.bytes_needed:,} bytes, and "
        f"{tensor.blob.size:,} were saved. Its values are lost. FSDP does this when it runs out of memory while "
        "gathering a full state dict. Next time save with torch.distributed.checkpoint, or with "
        "FullStateDictConfig(offload_to_cpu=True, rank0_only=True)."
    )
