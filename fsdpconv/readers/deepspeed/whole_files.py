"""Pipelines and mixtures of experts, for which DeepSpeed saves each layer or expert in a file of its own."""

import re

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError, DamagedError
from fsdpconv.parallel import open_each
from fsdpconv.readers.deepspeed.files import EXPERT, PIPELINE_LAYER, StateFile, unsupported
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.wrappers import uniquely
from fsdpconv.storage.base import Place
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.text import some


def pipeline_layers(candidate: Candidate) -> Tensors:
    """Named as `7.mlp.up_proj.weight`, by the layer's place in the pipeline. That is all that the files say."""
    places = _numbered(candidate, PIPELINE_LAYER, "layer")
    if not places:
        raise DamagedError(
            f"{candidate} is incomplete: it is of a pipeline, whose weights are in layer_*-model_states.pt, and has no "
            "such file. If each node saved to its own disk, pass every node's folder as SRC.",
            Code.INCOMPLETE,
        )
    layers = open_each(_tensors_in, places.values(), remote=candidate.files[0].remote)
    return {f"{at[0]}.{name}": each for at, layer in zip(places, layers, strict=True) for name, each in layer.items()}


def experts(candidate: Candidate, model: StateFile) -> Tensors:
    """The names in these files have each expert's number among all ranks' experts."""
    places, counts = _numbered(candidate, EXPERT, "layer", "expert"), model.fields.get("num_experts")
    if not isinstance(counts, list):
        raise unsupported(candidate, "expert parallelism, by a release before 0.6")
    expected = ((layer, expert) for layer, count in enumerate(counts) for expert in range(count))
    if absent := next((each for each in expected if each not in places), None):
        raise DamagedError(
            f"{candidate} is incomplete: layer_{absent[0]}_expert_{absent[1]}_mp_rank_00_model_states.pt is missing. "
            "If each node saved to its own disk, pass every node's folder as SRC. Otherwise that expert is lost.",
            Code.INCOMPLETE,
        )
    found = open_each(_tensors_in, places.values(), remote=candidate.files[0].remote)
    return uniquely((name, name, tensor) for each in found for name, tensor in each.items())


def _tensors_in(place: Place) -> Tensors:
    return (file := StateFile(place)).tensors(file.fields)


def _numbered(candidate: Candidate, pattern: re.Pattern[str], *groups: str) -> dict[tuple[int, ...], Place]:
    places: dict[tuple[int, ...], Place] = {}
    for place in candidate.files:
        if (match := pattern.fullmatch(place.name)) and all(match[group] for group in groups):
            if int(match["slice"] or 0):
                raise unsupported(candidate, f"tensor parallelism inside a pipeline or a mixture ({place.name})")
            other = places.setdefault(tuple(int(match[group]) for group in groups), place)
            if other is not place:
                raise AmbiguousError(f"{some([other, place])} are of one layer. Pass the files of one run and step.")
    return dict(sorted(places.items()))
