"""fairscale's FSDP shards, and so metaseq's, whose `param_metadata` names and shapes them."""

import math
from typing import Any

from fsdpconv.codes import Code
from fsdpconv.containers.torch_tensors import naturals
from fsdpconv.errors import DamagedError, UnsupportedError
from fsdpconv.readers.checkpoint import Checkpoint
from fsdpconv.readers.slices import SAVE_PROPERLY, cut_in_order, join_slices, module_path
from fsdpconv.readers.wrappers import strip_wrappers
from fsdpconv.tensors.lazy import LazyTensor, Tensors


def restore(tensors: Tensors, ranks: list[dict[str, Any]], checkpoint: Checkpoint) -> Tensors:
    """`ranks` holds each file's metadata."""
    others = {strip_wrappers(name): tensor for name, tensor in tensors.items()}
    parameters: Tensors = {}
    units = ranks[0]["param_metadata"]
    for number, unit in enumerate(units):
        path = strip_wrappers(unit["fsdp_path"])
        if unit.get("no_broadcast_optim_state"):
            raise UnsupportedError(
                f"'{path}' holds expert parameters, which differ on each rank and have no global names."
            )
        for key, contents in unit["params"].items():
            name = strip_wrappers(module_path(path, key))
            flat = join_slices(name, others.pop(name), checkpoint)
            paddings = [rank["param_metadata"][number]["params"][key]["padding"] for rank in ranks]
            _require_every_slice(name, flat, sum(math.prod(naturals(shape)) for shape in contents["shapes"]), paddings)
            parameters |= cut_in_order(flat, path, contents["names"], contents["shapes"])
    for unit in units:
        for pair in unit["shared_param_info"]:
            kept, alias = (strip_wrappers(module_path(unit["fsdp_path"], name)) for name in pair)
            parameters[alias] = parameters[kept]
    return others | parameters


def _require_every_slice(name: str, flat: LazyTensor, total: int, paddings: list[int]) -> None:
    """No world size is stored. But each rank recorded its own padding, which shows a surplus file or a wrong order."""
    files = len(paddings)
    length = flat.numel // files
    if flat.numel < total:
        raise DamagedError(
            f"The checkpoint is incomplete: {files} of {-(-total // length)} shard files found, and the others are "
            f"missing. Copy them from their nodes; without them, those slices are lost. {SAVE_PROPERLY}",
            Code.INCOMPLETE,
        )
    if paddings != [min(length, max(0, (rank + 1) * length - total)) for rank in range(files)]:
        raise DamagedError(f"The padding of {name} does not fit: the files are misnumbered, or of different runs.")
    if length != -(-total // files):
        raise DamagedError(f"There are more slices of {name} than it has: the files are of different runs.")
