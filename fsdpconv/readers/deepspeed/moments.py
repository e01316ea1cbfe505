"""The optimizer's state, which ZeRO cuts as it cuts the fp32 weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fsdpconv.containers.unpickler import collector_paused
from fsdpconv.errors import DamagedError, UnsupportedError, parsing
from fsdpconv.parallel import open_each
from fsdpconv.readers.checkpoint import Checkpoint, Value
from fsdpconv.readers.deepspeed import files, partitions
from fsdpconv.readers.deepspeed.files import StateFile
from fsdpconv.readers.deepspeed.partitions import Partition
from fsdpconv.readers.format import Candidate
from fsdpconv.storage.base import Place
from fsdpconv.tensors.computed import item
from fsdpconv.tensors.lazy import LazyTensor
from fsdpconv.tensors.views import Slice


def read(candidate: Candidate) -> Checkpoint | None:
    """For a folder whose weights have been read, and so whose files are known to be all there."""
    folders = files.sort_files(candidate)
    with collector_paused(), parsing(candidate):
        folder, model = folders[0], StateFile(folders[0].models[0])
        if not any(file.name.endswith("_optim_states.pt") for file in candidate.files):
            if (candidate.folders[0] / files.UNIVERSAL_FOLDER).is_dir():
                raise UnsupportedError("It is in a universal checkpoint, whose moments are not read.")
            if model.fields.get("optimizer"):
                raise UnsupportedError("DeepSpeed saved it without ZeRO, in a form that is not read.")
            return None
        if len(folders) > 1 or candidate.read().format != "deepspeed-zero":
            raise UnsupportedError("It is cut by tensor, pipeline or expert parallelism too, and not by ZeRO alone.")
        places = [folder.optimizers[rank] for rank in sorted(folder.optimizers)]
        ranks = open_each(_read_rank, places, remote=places[0].remote)
        return _by_parameter(partitions.shapes_of(model.fields["param_shapes"]), ranks, candidate)


def _read_rank(place: Place) -> tuple[Partition, dict[str, Any]]:
    file = StateFile(place)
    inner = file.value(partitions.inner_optimizer(file), "A partition of the optimizer's state")
    if not isinstance(inner, dict) or not {"state", "param_groups"} <= inner.keys():
        raise UnsupportedError("It is in DeepSpeed's elastic form, or in another that is not read.")
    return partitions.partition_in(file), inner


def _by_parameter(
    flats: partitions.Groups, ranks: Sequence[tuple[Partition, dict[str, Any]]], where: object
) -> Checkpoint:
    def groups_of(inner: dict[str, Any]) -> list[dict[str, Any]]:
        return [
            {name: value for name, value in group.items() if name != "param_names"}
            | {"params": [name for number in group["params"] for name in flats[number]]}
            for group in inner["param_groups"]
        ]

    first = ranks[0][1]
    if [number for group in first["param_groups"] for number in group["params"]] != list(range(len(flats))):
        raise DamagedError("Its groups are not those of the weights.")
    checkpoint = Checkpoint("deepspeed-zero")
    checkpoint.values["param_groups",] = Value([partial(groups_of, inner) for _, inner in ranks])
    for number, shapes in enumerate(flats):
        for field in first["state"].get(number, ()):
            entries = [inner["state"][number][field] for _, inner in ranks]
            if field == "step":
                steps = {item(each) if isinstance(each, LazyTensor) else each for each in entries}
                counter = Value([partial(float, step) for step in steps])
                checkpoint.values |= {("state", name, field): counter for name in shapes}
                continue
            like_weights = [
                _in_place_of(weights, number, moment, field)
                for (weights, _), moment in zip(ranks, entries, strict=True)
            ]
            for name, tensor in partitions.cut([shapes], like_weights, where).items():
                checkpoint.tensors["state", name, field] = tensor
    return checkpoint


def _in_place_of(weights: Partition, number: int, moment: object, field: str) -> Partition:
    """A rank's partition of one flat tensor, with a moment for the weights. That keeps the padding which they lose."""
    flat, padding = weights.flats[number], weights.padding[number : number + 1]
    most = flat.numel + sum(padding) + 2 * weights.world
    if not isinstance(moment, LazyTensor) or len(moment.shape) != 1 or not flat.numel <= moment.numel <= most:
        raise UnsupportedError(f"Its {field} does not have a value for each weight, as Adam's moments do.")
    return weights._replace(
        flats=[moment if moment.numel == flat.numel else Slice(moment, 0, flat.shape)],
        gaps=weights.gaps and weights.gaps[number : number + 1],
        padding=padding,
    )
