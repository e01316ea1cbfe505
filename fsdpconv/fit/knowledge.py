"""Asks the authorities in turn, cheapest first, how some tensors fit the model of a config."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fsdpconv.fit.authorities import Authority, BaseHeaders, BuiltInTable
from fsdpconv.fit.fit import Fit
from fsdpconv.fit.search import Search
from fsdpconv.model.config import Config, Library
from fsdpconv.model.quantization import quantized_modules
from fsdpconv.tensors.lazy import Tensors


@dataclass(frozen=True)
class Knowledge:
    config: Config
    installed: Authority
    """The library that the config is for."""
    base: Tensors
    """The weights of --model, if it has any."""
    base_label: str
    base_fields: dict[str, Any]
    """The config that those weights are for."""

    def authorities(self) -> list[Authority]:
        """Cheapest first, except that transformers knows more of its classes than any headers show."""
        if self.config.library is Library.TRANSFORMERS:
            return [*self._table(), self.installed, *self._headers()]
        return [*self._headers(), self.installed]

    def _table(self) -> Iterator[Authority]:
        """Code beside the config may be an older twin of a class of the library, but only under that one's name."""
        table, config = BuiltInTable(), self.config
        if not config.has_own_code or config.class_name in table.classes(config):
            yield table

    def _headers(self) -> Iterator[Authority]:
        if self.base and not quantized_modules(self.base):
            yield BaseHeaders(self.base, self.base_label, self.base_fields)

    def find_fit(self, search: Search) -> Fit | None:
        """None if nobody knows the model."""
        if self.config.library is Library.TRANSFORMERS:
            whole = self._by_transformers(search)
            is_misfit = (
                whole is not None and whole.comparison.is_another_model and not search.circumstances.is_quantized
            )
            return (self._of_a_part(search) if is_misfit else None) or whole
        fit = None
        for authority in self.authorities():
            if fit is None or not search.is_good(fit):
                fit = search.best(authority) or fit
        return fit

    def _of_a_part(self, search: Search) -> Fit | None:
        """One tower may have been trained alone, as AutoModelForCausalLM takes the text side of a multimodal model."""
        parts = (replace(search, config=config).best(BuiltInTable()) for config in self.config.parts())
        fits = [fit for fit in parts if fit and not fit.comparison.faults]
        return replace(fits[0], is_of_a_part=True) if len(fits) == 1 else None

    def _by_transformers(self, search: Search) -> Fit | None:
        fit = next(map(search.best, self._table()), None)
        if fit and (search.is_good(fit) or _is_a_fragment(fit, search)):
            return fit
        observed = search.best(self.installed)
        # transformers 4 does not know the names that 5 trains under, so it overrules the table only if it is content.
        if observed and (fit is None or _is_current(observed) or search.is_good(observed)):
            fit = observed
        if fit and (search.is_good(fit) or _is_of_the_named_class(fit, search, observed)):
            return fit
        # The config names a class of its own, which may differ from any of the library's.
        return next(map(search.best, self._headers()), None)


def _is_a_fragment(fit: Fit, search: Search) -> bool:
    """Every tensor has its place, and most are absent. No flaw of the table would explain that."""
    found = fit.comparison
    is_sparse = len(found.missing) > 2 * len(fit.spelling.in_memory.tensors)
    return is_sparse and not (found.conflicts or found.leftover or search.config.has_own_code)


def _is_current(fit: Fit) -> bool:
    return not fit.architecture.source.startswith("transformers 4")


def _is_of_the_named_class(fit: Fit, search: Search, observed: Fit | None) -> bool:
    config = search.config
    if config.has_own_code:
        return fit is observed
    return not config.class_name or config.class_name in fit.authority.classes(config)
