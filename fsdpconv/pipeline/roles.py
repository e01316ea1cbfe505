"""What each tensor is to the model: by its class where that is known, and otherwise by its name."""

from enum import Enum, auto
from functools import cached_property

from fsdpconv.model import roles
from fsdpconv.weights import Kind, Weights


class Role(Enum):
    PARAMETER = auto()
    BUFFER = auto()
    OTHER = auto()
    """It lies outside the model, or nothing says what it is."""


class Roles:
    """Nothing is worked out until it is asked for, since a sound model raises no question."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    @cached_property
    def _by_class(self) -> dict[str, Role]:
        fit = self._weights.fit
        parameters = fit.architecture.parameters if fit else {}
        return {
            own: Role.BUFFER if parameters[name].is_buffer else Role.PARAMETER
            for name, names in self._weights.names_for(parameters).items()
            for own in names
        }

    @cached_property
    def _outside(self) -> set[str]:
        fit = self._weights.fit
        tails = {name.rpartition(".")[0].rpartition(".")[2] for name in fit.comparison.outside} if fit else set()
        return {name for name in self._weights.tensors if name.rpartition(".")[0].rpartition(".")[2] in tails}

    def of(self, name: str) -> Role:
        if name in self._by_class:
            return self._by_class[name]
        if roles.is_buffer(name):
            return Role.BUFFER
        if name in self._outside or self._weights.kind is Kind.TRAINING_STATE:
            return Role.OTHER
        # With a class, what is left are quantized weights, or tensors under names of the user's.
        is_of_a_model = self._weights.fit is not None or self._weights.kind is Kind.ADAPTER
        return Role.PARAMETER if is_of_a_model or roles.is_parameter(name) else Role.OTHER
