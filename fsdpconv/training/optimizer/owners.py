"""The parameters as the optimizer knew them, and where each is in the result."""

from collections import defaultdict

from fsdpconv.errors import AmbiguousError, UnsupportedError
from fsdpconv.job import Job
from fsdpconv.matching.sources import BaseHeaders
from fsdpconv.model import roles
from fsdpconv.model.families import is_reordered
from fsdpconv.names.naming import PUBLISHED
from fsdpconv.pipeline.results import Result
from fsdpconv.readers.wrappers import strip_wrappers
from fsdpconv.tensors.computed import Scaled, uncast
from fsdpconv.tensors.lazy import LazyTensor, Tensors
from fsdpconv.tensors.scanning import unscanned
from fsdpconv.training.in_memory import InMemory
from fsdpconv.weights import Kind


class Owners:
    def __init__(self, result: Result, model: InMemory, job: Job) -> None:
        self._result, self._model, self._may_lack = result, model, job.options.selects
        self.names_in_optimizer: dict[str, str] = {}
        """Where the new optimizer will know a parameter by another name than its weight has."""
        self._homes: dict[str, set[str]] = defaultdict(set)
        # save_pretrained renames the weights and sorts them, but the optimizer had them as the class holds them.
        self._is_by_class = job.checkpoint.published and _is_held_as_trained(result, model)
        self.is_ordered = self._is_by_class or job.checkpoint.ordered
        self._trained: Tensors = model.weights.tensors if self._is_by_class else result.stored[0]
        self.is_ordered &= not (self._is_by_class and self._may_lack)
        for name in model.weights.tensors:
            for origin in (name,) if self._is_by_class else model.weights.origins_of(name):
                self._homes[origin].add(model.first_names.get(name, name))

    def parameters(self) -> Tensors:
        """As `named_parameters` gives them: in order, without buffers, and a tied one once."""
        if not self.is_ordered:
            raise AmbiguousError("It only numbers its parameters, and the weights' files do not keep their order.")
        firsts: dict[object, str] = {}
        for name, tensor in self._trained.items():
            homes = self._homes.get(name) or {name}
            if tensor.dtype.castable and not any(map(self.is_buffer, homes)):
                is_tied = homes <= self._model.first_names.keys()
                firsts.setdefault(min(homes) if is_tied else (name,), name)
        return {name: self._trained[name] for name in firsts.values()}

    def is_buffer(self, name: str) -> bool:
        match = self._result.resolved.match
        known = match and not isinstance(match.source, BaseHeaders) and match.architecture.parameters.get(name)
        return known.is_buffer if known else roles.is_buffer(name)

    def trained_name(self, key: str) -> str:
        """Without the wrappers' parts."""
        name = strip_wrappers(key)
        while name not in self._trained and name.startswith("module."):
            name = name.removeprefix("module.")
        if name not in self._trained and self._result.kind is Kind.PEFT_STATE:
            # PEFT takes the adapter's name out of the weights that it saves, and the optimizer goes on using it.
            steps = name.split(".")
            shorter = (".".join(steps[:place] + steps[place + 1 :]) for place in (len(steps) - 2, len(steps) - 1))
            if saved := next((each for each in shorter if ".lora_" in each and each in self._trained), None):
                self.names_in_optimizer[saved], name = name, saved
        if name not in self._trained:
            raise AmbiguousError(f"It is for {key}, and the weights have no such name.")
        return name

    def home_of(self, name: str) -> str | None:
        """The parameter's name in the result. None if the user has left it out."""
        homes = self._homes.get(name, set())
        if not homes and self._may_lack:
            return None
        if len(homes) != 1 or not self._is_made_of_one(min(homes)):
            raise UnsupportedError(
                f"{name} is joined, cut up or left out in the result, and its moments cannot follow."
            )
        return min(homes)

    def _is_made_of_one(self, home: str) -> bool:
        return self._is_by_class or len(set(self._model.weights.origins_of(home))) == 1

    def moved(self, name: str, home: str, moment: LazyTensor) -> LazyTensor:
        """With its elements where those of its weight have gone."""
        trained, written = self._trained[name], self._model.weights.tensors[home]
        if moment.shape != trained.shape:
            raise UnsupportedError(f"{name} has the shape {list(trained.shape)}, and its moments {list(moment.shape)}.")
        source = uncast(unscanned(written))
        if self._is_by_class or source is trained or home in self._model.first_names:
            moved = {home: moment}
        else:
            published = self._result.resolved.stored_naming.to_published({name: moment}).tensors
            moved = self._model.naming.to_published(published).tensors
        if moved.keys() != {home} or moved[home].shape != written.shape or isinstance(source, Scaled):
            raise UnsupportedError(f"{name} is changed in the result, in a way that its moments cannot follow.")
        return moved[home]


def _is_held_as_trained(result: Result, model: InMemory) -> bool:
    """Whether the installed transformers has the parameters that the run's had, in the same order."""
    match, config, resolved = result.resolved.match, result.config, result.resolved
    if not (match and config) or isinstance(match.source, BaseHeaders) or resolved.stored_naming.is_a_trainers:
        return False
    is_from_5 = config.beside_checkpoint and str(config.original.get("transformers_version")).startswith("5.")
    if resolved.naming is not PUBLISHED:  # --names stored
        return (
            not is_reordered(config.model_type) and model.weights.tensors.keys() <= match.architecture.parameters.keys()
        )
    return is_from_5 or not is_reordered(config.model_type)
