"""The files in a DeepSpeed tag folder, and the kinds of parallelism that their names give away."""

from dataclasses import dataclass, field
from typing import Any

from fsdpconv import limits
from fsdpconv.codes import Code
from fsdpconv.containers.torch_file import TorchFile, open_torch_file
from fsdpconv.containers.torch_tensors import is_tensor, plain_tensor
from fsdpconv.errors import AmbiguousError, DamagedError, UnsupportedError
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.pickles.tree import plain_value
from fsdpconv.regexes import regex
from fsdpconv.storage.base import Place
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.text import rank_list

NAME = regex(r"(bf16_)?(zero_pp_rank_(?P<rank>[0-9]+)_?)?mp_rank_(?P<slice>[0-9]+)_(?P<kind>model|optim)_states\.pt")
PIPELINE_LAYER = regex(r"layer_(?P<layer>[0-9]+)(-model_(?P<slice>[0-9]+))?-model_states\.pt")
EXPERT = regex(
    r"(layer_(?P<layer>[0-9]+)_)?(expert_(?P<expert>[0-9]+)|expp_rank_[0-9]+)_mp_rank_(?P<slice>[0-9]+)"
    r"_(model|optim)_states\.pt"
)
UNIVERSAL_FOLDER = "zero"


def unsupported(where: object, kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where} was saved by DeepSpeed with {kind}, which is not read. Nothing is lost: load it with the same "
        "DeepSpeed job, and save a gathered state dict."
    )


class StateFile:
    """One model_states or optim_states file. Only its pickle is read."""

    def __init__(self, place: Place) -> None:
        self.place = place
        with place.open().browsing():
            self._source: TorchFile = open_torch_file(place.open())
        if not isinstance(self._source.root, dict):
            raise DamagedError(f"{place} is named as DeepSpeed's files are, but holds no dict.")
        self.fields: dict[str, Any] = self._source.root

    def tensor(self, record: Any, name: str) -> LazyTensor:
        if not is_tensor(record):
            raise ValueError(f"{name} is no tensor")
        return plain_tensor(record, self._source, name)

    def value(self, node: Any, name: str) -> Any:
        return plain_value(node, self._source, name)

    def tensors(self, state: dict[str, Any]) -> Tensors:
        return {name: self.tensor(each, name) for name, each in state.items() if is_tensor(each)}


@dataclass
class TagFolder:
    candidate: Candidate
    models: dict[int, Place] = field(default_factory=dict)
    optimizers: dict[int, Place] = field(default_factory=dict)
    """Both by data-parallel rank."""
    is_stage_3: bool = False

    def require(self, files: dict[int, Place], world: int, kind: str) -> list[Place]:
        limits.enforce(world, limits.RANKS, "ranks", self.candidate)
        if absent := set(range(world)) - files.keys():
            fallback = "" if self.is_stage_3 or 0 not in self.models else f" {self.models[0]} has them in 16 bits."
            raise DamagedError(
                f"{self.candidate} is incomplete: the *_{kind}_states.pt of {rank_list(absent)} of {world} is missing, "
                "and ZeRO keeps a part of the weights in each. If each node saved to its own disk, pass every node's "
                f"folder as SRC. Otherwise those parts are lost.{fallback}",
                Code.INCOMPLETE,
            )
        if surplus := files.keys() - range(world):
            raise DamagedError(
                f"{self.candidate} was saved by {world} ranks, but also has a file of {rank_list(surplus)}. Two runs "
                "have used this tag: move the other one's files away."
            )
        return [files[rank] for rank in range(world)]


def sort_files(candidate: Candidate) -> dict[int, TagFolder]:
    """By the number after `mp_rank`, which is a tensor-parallel rank or a pipeline stage."""
    folders: dict[int, TagFolder] = {}
    for place in candidate.files:
        if (match := NAME.fullmatch(place.name)) is None:
            continue
        folder = folders.setdefault(int(match["slice"]), TagFolder(candidate))
        files = folder.models if match["kind"] == "model" else folder.optimizers
        folder.is_stage_3 |= match["kind"] == "model" and match["rank"] is not None
        other = files.setdefault(int(match["rank"] or 0), place)
        # Each node may have a copy of the one model file of stages 1 and 2.
        if other is not place and (other.name != place.name or match["rank"] is not None):
            raise AmbiguousError(f"{other} and {place} are both of one rank. Pass the files of one run and step.")
    return dict(sorted(folders.items()))


def require_one_step(models: list[StateFile], where: object) -> None:
    """Each tensor-parallel rank and each pipeline stage has a model file."""
    first = models[0]
    for other in models[1:]:
        steps = [each.fields.get("global_steps") for each in (first, other)]
        if steps[0] != steps[1]:
            raise DamagedError(
                f"The files in {where} are from different steps: {first.place.name} is at step {steps[0]:d}, and "
                f"{other.place.name} at step {steps[1]:d}. Use a tag whose files are all from one step.",
                Code.MIXED_RANKS,
            )
