"""A diffusers pipeline as the base model: which of its components a checkpoint is of."""

from collections import defaultdict

from fsdpconv.errors import AmbiguousError
from fsdpconv.model.base_model import BaseModel
from fsdpconv.readers.wrappers import strip_wrappers
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.tensors.lazy import Shape, Tensors
from fsdpconv.text import some

INDEX = "model_index.json"
_PEFT_STEPS = regex(r"base_model\.model\.|\.base_layer(?=\.)")
_FACTOR = regex(r"(.+)\.lora_([AB])\.(\w+\.)?weight")


def is_pipeline(folder: Place) -> bool:
    """Some have a config.json beside their index, which is no model's."""
    return (folder / INDEX).is_file()


def component_for(pipeline: BaseModel, tensors: Tensors) -> BaseModel:
    """The one whose weights have the names of `tensors`, behind any prefix."""
    listed = (pipeline.folder / INDEX).open().read_json()
    names = [name for name in listed if name.isidentifier() and (pipeline.folder / name / "config.json").is_file()]
    components = {name: pipeline.inside(name) for name in names}
    endings = _endings(tensors)
    scores = {name: _score(component.tensors, endings) for name, component in components.items()}
    best = max(scores.values(), default=0)
    whole = [name for name in names if scores[name] >= 2 * len(components[name].tensors) > 0]
    # A checkpoint may hold several whole components, of which the largest need not be the trained one.
    chosen = whole if len(whole) > 1 and not _are_nested(whole, components) else [n for n in names if scores[n] == best]
    if not best:
        chosen = [name for name in names if not components[name].tensors]
    if len(chosen) != 1:
        usual = min(chosen or names or ["unet"], key=lambda name: not name.startswith(("unet", "transformer")))
        example = pipeline.inside(usual).name
        which = f"fits {some(chosen)} of them" if best else "fits none of them"
        raise AmbiguousError(
            f"{pipeline.name} is a pipeline of {some(names, 8)}, and the checkpoint {which}. Name the component that "
            f"was trained, as with --model {example}."
        )
    return components[chosen[0]]


def _endings(tensors: Tensors) -> dict[str, list[Shape]]:
    """Every ending of the tensors' names, with their shapes. An adapter gives one size of its layer's weight."""
    endings = defaultdict(list)
    for stored, tensor in tensors.items():
        name, shape = _PEFT_STEPS.sub("", strip_wrappers(stored)), tensor.shape
        if match := _FACTOR.fullmatch(name):
            name, shape = f"{match[1]}.weight", shape[:1] if match[2] == "B" else (-1,)
        steps = name.split(".")
        for depth in range(len(steps)):
            endings[".".join(steps[depth:])].append(shape)
    return endings


def _score(component: Tensors, endings: dict[str, list[Shape]]) -> int:
    """A point for each name that is there, and another if the shape agrees."""
    score = 0
    for name, tensor in component.items():
        shapes = endings.get(name) or endings.get(name.partition("text_model.")[2], [])
        score += bool(shapes) + (tensor.shape in shapes or tensor.shape[:1] in shapes)
    return score


def _are_nested(names: list[str], components: dict[str, BaseModel]) -> bool:
    """Whether the largest has all that the others have, as a text encoder with a projection may."""
    largest = max((components[name].tensors.keys() for name in names), key=len)
    return all(components[name].tensors.keys() <= largest for name in names)
