"""One rank's part of a DTensor or a ShardedTensor, from its records."""

from __future__ import annotations

import math
from array import array
from functools import lru_cache
from typing import Any, NamedTuple

from fsdpconv import limits
from fsdpconv.containers.hashing import require_small_tuples
from fsdpconv.containers.torch_file import TorchFile
from fsdpconv.containers.torch_tensors import dtype_named, naturals, plain_tensor, subclass_of, unsupported, unwrap
from fsdpconv.containers.unpickler import Record, fields_of, kind_of
from fsdpconv.errors import DamagedError, Error, UnsupportedError
from fsdpconv.readers.pickles import placements
from fsdpconv.readers.pickles.placements import Cut
from fsdpconv.readers.series.rank_file import LocalShards, Membership
from fsdpconv.tensors.boxes import row_major_strides
from fsdpconv.tensors.computed import REDUCTIONS
from fsdpconv.tensors.dtypes import U8
from fsdpconv.tensors.lazy import LazyTensor, Shape, Unreadable
from fsdpconv.tensors.stored import Stored

_MOST_BOXES = 1 << 12


class _Mesh(NamedTuple):
    shape: Shape
    coordinate: Shape | None
    membership: Membership | None
    names: tuple[Any, ...]

    @property
    def is_within_expert_group(self) -> bool:
        """Whether it shards one expert-parallel rank's experts, and leaves the `ep` dimension itself out."""
        return "ep_fsdp" in self.names and "ep" not in self.names


class ShardReader:
    """Turns one file's tensor records into lazy tensors or local shards."""

    def __init__(self, source: TorchFile) -> None:
        self._source = source
        self._meshes: dict[int, _Mesh] = {}
        self._boxes = 0

    def read(self, record: Record, name: str) -> LazyTensor | LocalShards:
        record = unwrap(record)
        kind = subclass_of(record)
        if kind not in ("DTensor", "ShardedTensor"):
            return plain_tensor(record, self._source, name)
        try:
            local = self._dtensor(record, name) if kind == "DTensor" else self._sharded_tensor(record, name)
        except Error as error:
            local = LocalShards(U8, (1,), None, "", error=error)
        most = 64 * _MOST_BOXES + 2 * self._source.pickle_size
        limits.enforce(self._boxes, most, "pieces for its size", self._source.file)
        return local

    def _local(self, record: Record, name: str) -> Stored:
        tensor = plain_tensor(record, self._source, name)
        if isinstance(tensor, Unreadable):
            raise tensor.error
        assert isinstance(tensor, Stored)
        return tensor

    def _sharded_tensor(self, record: Record, name: str) -> LocalShards:
        shards, whole, group, *_ = record.state if record.kind == "ShardedTensor" else record.args[3]
        dtype, shape = dtype_named(whole.fields["tensor_properties"].state[0], name), naturals(whole.fields["size"])
        rank, world, peers = naturals(
            [group.fields[k] for k in ("global_rank", "global_world_size", "local_world_size")]
        )
        limits.enforce(world, limits.RANKS, "ranks", self._source.file)
        local = LocalShards(dtype, shape, Membership(rank, world, None), f"world size {world}, sharded over {peers}")
        self._boxes += len(shards)
        for shard in shards:
            tensor, box = self._local(shard.fields["tensor"], name), shard.fields["metadata"].fields
            sizes = naturals(box["shard_sizes"])
            if tensor.shape != sizes and (tensor.numel or math.prod(sizes)):
                raise self._shape_error(name, tensor.shape, sizes)
            local.boxes.append((naturals(box["shard_offsets"]), tensor))
        return local

    def _dtensor(self, record: Record, name: str) -> LocalShards:
        dtype, shape = dtype_named(record.args[2][1], name), naturals(record.args[2][2])
        fields = fields_of(record.args[3])
        spec = fields["_spec"].fields
        if id(spec["mesh"]) not in self._meshes:
            self._meshes[id(spec["mesh"])] = self._mesh(spec["mesh"].fields, name)
        mesh = self._meshes[id(spec["mesh"])]
        kinds = [kind_of(placement) for placement in spec["placements"]]
        local = LocalShards(dtype, shape, mesh.membership, f"mesh {list(mesh.shape)} ({', '.join(kinds)})")
        local.is_one_expert_group = mesh.is_within_expert_group
        if mesh.coordinate is None:
            return local
        cuts: dict[int, Cut] = {}
        for axis, (placement, ranks, at) in enumerate(
            zip(spec["placements"], mesh.shape, mesh.coordinate, strict=True)
        ):
            options = placement.fields
            if kinds[axis] in ("Shard", "_StridedShard"):
                (factor,) = naturals([options.get("split_factor", options.get("_split_factor", 1))])
                limits.enforce(factor, _MOST_BOXES, "a split factor", name)
                cuts[axis] = Cut(range(len(shape))[options["dim"]], factor, ranks, at)
            elif kinds[axis] in ("Partial", "_Partial") and self._reducible(options["reduce_op"], local):
                local.reduction, local.term, local.terms = options["reduce_op"], (*local.term, at), local.terms * ranks
            elif kinds[axis] != "Replicate":
                raise unsupported(f"DTensor with this {kinds[axis]} placement", name, self._source)
        pieces = math.prod(cut.split_factor for cut in cuts.values())
        limits.enforce(pieces, _MOST_BOXES, "strided pieces", name)
        self._boxes += min(pieces, math.prod(shape))
        order = [axis for entry in spec.get("shard_order") or () for axis in entry.args[1]]
        ordered = [cuts[axis] for axis in (order if sorted(order) == list(cuts) else cuts)]
        # Before torch 2.5 had _StridedShard, FSDP2 over tensor parallelism recorded its cuts the wrong way round.
        twice = len({cut.dim for cut in ordered if cut.ranks > 1}) < sum(cut.ranks > 1 for cut in ordered)
        local.order_in_doubt = twice and "._tensor." in record.args[1].module and "tp" in mesh.names
        local.boxes = self._place(self._local(fields["_local_tensor"], name), shape, ordered, name)
        return local

    @staticmethod
    def _reducible(operation: Any, local: LocalShards) -> bool:
        exact = local.dtype.castable or (local.dtype.numpy is not None and operation != "avg")
        return exact and isinstance(operation, str) and operation in REDUCTIONS and local.reduction in (None, operation)

    def _place(self, tensor: Stored, shape: Shape, cuts: list[Cut], name: str) -> list[tuple[Shape, LazyTensor]]:
        in_shard_order = placements.as_shard_order(cuts)
        if in_shard_order is None and placements.is_strided_twice(cuts):
            raise UnsupportedError(
                f"{name} in {self._source.file} has two strided placements on one axis, as FSDP2 over a packed "
                "tensor-parallel weight gives. FSDP2 and DTensor order such rows differently, and the file does not "
                "say which did. Load it in the training job, and save the weight gathered along tp."
            )
        # The two readings of a strided placement differ only for some uneven sizes, where the local shape decides.
        for reading in (in_shard_order or cuts, cuts):
            dims = placements.local_runs(shape, reading)
            expected = placements.local_shape(dims)
            if tensor.shape == expected:
                return [(corner, tensor.narrow(at, sizes)) for corner, at, sizes in placements.boxes(dims)]
            if not tensor.numel and not math.prod(expected):
                return []
        raise self._shape_error(name, tensor.shape, expected)

    def _shape_error(self, name: str, found: Shape, expected: Shape) -> DamagedError:
        return DamagedError(
            f"{name} in {self._source.file} has a local shard of shape {list(found)}, where its placement calls for "
            f"{list(expected)}. Its position cannot be told. Save with torch.distributed.checkpoint instead."
        )

    def _mesh(self, fields: dict[str, Any], name: str) -> _Mesh:
        """DeviceMesh pickled a tensor of ranks up to torch 2.9, and a layout over the world's ranks since."""
        grid = fields.get("mesh", fields.get("_mesh"))
        if grid is not None:
            tensor = self._local(grid, name)
            shape, world = tensor.shape, self._integers(tensor)
        else:
            layout = fields["_layout"].fields
            axes = [axis.fields["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
            shape = naturals([_product(axis) for axis in axes])
            world = self._integers(self._local(fields["_rank_map"], name))
        limits.enforce(max(math.prod(shape), *world), limits.RANKS, "ranks", self._source.file)
        names = tuple(fields.get("mesh_dim_names") or fields.get("_mesh_dim_names") or ())
        if fields["_coordinate_on_dim"] is None:
            return _Mesh(shape, None, None, names)
        coordinate = naturals(fields["_coordinate_on_dim"])
        if any(at >= size for at, size in zip(coordinate, shape, strict=True)):
            raise ValueError("a rank lies outside its mesh")
        flat = sum(at * stride for at, stride in zip(coordinate, row_major_strides(shape), strict=True))
        whole = math.prod(shape) == len(world)
        rank = world[flat] if whole else fields.get("_rank")
        if rank is None:
            return _Mesh(shape, coordinate, None, names)
        holders = _shared(frozenset(world if whole else _submesh(world, rank, fields["_layout"].fields)))
        return _Mesh(shape, coordinate, Membership(naturals([rank])[0], max(world) + 1, holders), names)

    def _integers(self, tensor: Stored) -> list[int]:
        limits.enforce(tensor.numel, limits.RANKS, "ranks", self._source.file)
        return array({"int32": "i", "int64": "q"}[tensor.dtype.torch], tensor.read()).tolist()


@lru_cache(maxsize=1 << 10)
def _shared(ranks: frozenset[int]) -> frozenset[int]:
    """Every file lists all the ranks of its mesh, and one copy of that will do."""
    return ranks


def _flatten(numbers: Any) -> list[int]:
    require_small_tuples([numbers], limits.DIMENSIONS * 8)
    return [numbers] if isinstance(numbers, int) else [n for part in tuple.__iter__(numbers) for n in _flatten(part)]


def _product(sizes: Any) -> int:
    return math.prod(naturals(_flatten(sizes)))


def _submesh(world: list[int], rank: int, layout: dict[str, Any]) -> list[int]:
    """The ranks that differ from `rank` only along the layout's axes."""
    axes = [axis.fields for axis in layout["axes"]] if "axes" in layout else [layout]
    positions = [world.index(rank)]
    for axis in axes:
        for size, stride in zip(_flatten(axis["shape"]), _flatten(axis["stride"]), strict=True):
            if size > 1:
                positions = [p + (step - p // stride % size) * stride for p in positions for step in range(size)]
    return [world[position] for position in positions]
