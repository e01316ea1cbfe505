"""What DeepSpeed's files leave open, and the model's names and shapes settle: AutoTP's axes, and a pipeline's names."""

from collections import defaultdict

from fsdpconv.codes import Code
from fsdpconv.errors import DamagedError, Error, UnsupportedError
from fsdpconv.flat.layout import FlatLayout
from fsdpconv.model import roles
from fsdpconv.readers.wrappers import uniquely
from fsdpconv.regexes import regex
from fsdpconv.tensors.assembled import concatenate
from fsdpconv.tensors.copies import Copies, CopyKind, RankSlices
from fsdpconv.tensors.lazy import LazyTensor, Shape, Tensors, Unreadable
from fsdpconv.text import some

# AutoTP cuts these into plain runs of rows or columns. How it cuts a fused layer depends on its release and its plan.
_PLAIN = regex(r"(^|\.)((q|k|v|o|out|q_b|kv_b|gate|up|down)_proj|w[123]|fc[12]|lm_head|embed_tokens)\.(weight|bias)$")
_IN_A_LAYER = regex(r"(.*?\.(?:layers|layer|h|blocks))\.[0-9]+\.(.+)")


def join_slices(tensors: Tensors, layout: FlatLayout) -> Tensors:
    """A tensor that cannot be joined refuses only the jobs that need it."""
    shapes, joined = {entry.name: entry.shape for entry in layout.entries}, dict(tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, RankSlices):
            steps = name.split(".")  # A wrapper may stand before the model's own name.
            shape = next(filter(_is_a_shape, (shapes.get(".".join(steps[n:])) for n in range(len(steps)))), None)
            try:
                joined[name] = _joined(name, list(enumerate(tensor.slices)), shape)
            except Error as error:
                joined[name] = Unreadable(tensor.dtype, tensor.shape, error)
    return joined


def _is_a_shape(shape: Shape | None) -> bool:
    return shape is not None


def _joined(name: str, slices: list[tuple[int, LazyTensor]], shape: Shape | None) -> LazyTensor:
    if shape is None:
        raise UnsupportedError(
            f"{name} is no tensor of the model, so nothing says whether AutoTP has cut it. Leave it out with "
            "--exclude, or describe the whole of what was trained with --layout."
        )
    if all(each.shape == shape for _, each in slices):
        return Copies(slices, CopyKind.REPLICAS)
    for axis in range(len(shape)):
        fits = all(each.shape[:axis] + each.shape[axis + 1 :] == shape[:axis] + shape[axis + 1 :] for _, each in slices)
        if not (fits and sum(each.shape[axis] for _, each in slices) == shape[axis]):
            continue
        if _PLAIN.search(name):
            return concatenate(name, slices, axis)
        raise UnsupportedError(
            f"AutoTP has cut {name}, a fused layer whose order of rows is not known. Nothing is lost: load it with the "
            "same DeepSpeed job, and save a gathered state dict."
        )
    found = some(str(list(each.shape)) for _, each in slices)
    raise DamagedError(f"The slices of {name} are {found}, which do not make the model's {list(shape)}. Check --model.")


def name_pipeline_layers(tensors: Tensors, layout: FlatLayout, *, ties_head: bool) -> Tensors:
    """A layer of the pipeline whose tensors are named as in one of the model's blocks is the next block.

    The others must hold what lies outside the blocks, which is known by its shape.
    """
    inside = [match for entry in layout.entries if (match := _IN_A_LAYER.fullmatch(entry.name))]
    stacks, in_blocks = {match[1] for match in inside}, {match[2] for match in inside}
    depth = len({roles.layer_of(match[0]) for match in inside})
    outside = {entry.name: entry.shape for entry in layout.entries if not _IN_A_LAYER.fullmatch(entry.name)}
    layers: dict[str, list[str]] = defaultdict(list)
    for name in tensors:
        layers[name.partition(".")[0]].append(name)

    renamed: dict[str, str] = {}
    blocks = 0
    for names in layers.values():
        # The pipeline's own module may hold the block as a child.
        starts = {name.removesuffix(own) for name in names for own in in_blocks if name.endswith(f".{own}")}
        if len(stacks) == len(starts) == 1:
            start = min(starts)
            renamed |= {name: f"{min(stacks)}.{blocks}.{name.removeprefix(start)}" for name in names}
            blocks += 1
            continue
        for name in names:
            leaf = name.rpartition(".")[2]
            fitting = [own for own in outside if own.rpartition(".")[2] == leaf and outside[own] == tensors[name].shape]
            fitting = [own for own in fitting if not (roles.is_embedding(own) if blocks else roles.is_head(own))]
            if len(fitting) == 1:
                renamed[name] = fitting[0]
            elif not roles.is_buffer(name):
                raise UnsupportedError(
                    f"The pipeline's files name a tensor only by its layer, as in {name}, and the model has "
                    f"{'several' if fitting else 'none'} that this could be. Nothing is lost: check --model, or load "
                    "it with the same DeepSpeed job and save a gathered state dict."
                )
    if blocks != depth:  # The later blocks would have taken a lost one's place.
        raise DamagedError(
            f"The pipeline's files hold {blocks} blocks, and the model has {depth}. If each node saved to its own "
            "disk, pass every node's folder as SRC. Otherwise check --model.",
            Code.INCOMPLETE,
        )
    for name in sorted(outside.keys() - set(renamed.values()), reverse=True):
        if not (roles.is_buffer(name) or (ties_head and roles.is_head(name))):
            raise DamagedError(
                f"The pipeline is incomplete: no layer_*-model_states.pt holds {name}. If each node saved to its own "
                "disk, pass every node's folder as SRC.",
                Code.INCOMPLETE,
            )
    return uniquely((old, new, tensors[old]) for old, new in renamed.items())
