"""Asks the authorities in turn, cheapest first, how some tensors fit the model of a config.

The built-in table may accept an exact fit. Anything else is for transformers to say.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from fsdpconv.errors import AmbiguousError
from fsdpconv.fit.architecture import Architecture
from fsdpconv.fit.authorities import Authority, BaseHeaders, BuiltInTable, InstalledDiffusers, InstalledTransformers
from fsdpconv.fit.fit import Fit
from fsdpconv.fit.search import Search
from fsdpconv.model.config import Config, Library
from fsdpconv.names.templates import folded

_TABLE = BuiltInTable()


@dataclass(frozen=True)
class Knowledge:
    config: Config
    transformers: InstalledTransformers
    headers: BaseHeaders | None
    """Those of --model, if it has weights that are not quantized."""

    def authorities(self) -> list[Authority]:
        """Cheapest first, except that transformers knows more of its classes than any headers show."""
        headers: list[Authority] = [self.headers] if self.headers else []
        if self.config.library is Library.TRANSFORMERS:
            cached: list[Authority] = [] if self.transformers.runs_own_code(self.config) else [_TABLE]
            return [*cached, self.transformers, *headers]
        return [*headers, InstalledDiffusers()] if self.config.library is Library.DIFFUSERS else headers

    def find_fit(self, search: Search) -> Fit | None:
        """None if nobody knows the model."""
        if self.config.library is not Library.TRANSFORMERS:
            fit = self._by_headers(search)
            if self.config.library is Library.DIFFUSERS and (self.config.changes or not (fit and search.is_exact(fit))):
                return search.best(InstalledDiffusers()) or fit
            return fit
        fit = self._by_transformers(search, search.best)
        if fit and not search.is_exact(fit) and _may_be_another_class(fit, self.transformers):
            fit = None
        if fit is None:
            return None if self.rejection() else self._by_headers(search)
        return (self._of_a_part(search) if fit.comparison.is_another_model else None) or fit

    def refit(self, search: Search, earlier: Fit) -> Fit | None:
        """For tensors that have changed since the `earlier` fit, and for its class."""
        name = earlier.architecture.name
        if earlier.authority is _TABLE:
            return self._by_transformers(search, lambda authority: search.as_named(authority, name))
        return search.as_named(earlier.authority, name)

    def describe(self, fit: Fit, config: Config) -> Architecture | None:
        """The fit's class under another config."""
        name = fit.architecture.name
        described = fit.authority.describe(name, config)
        return self.transformers.describe(name, config) if described is None and fit.authority is _TABLE else described

    def rejection(self) -> str | None:
        return self.transformers.rejection(self.config)

    def _by_transformers(self, search: Search, ask: Callable[[Authority], Fit | None]) -> Fit | None:
        if not self.transformers.runs_own_code(search.config):
            with suppress(AmbiguousError):
                if (fit := ask(_TABLE)) and search.is_exact(fit) and _table_knows_the_rivals(fit, search.config):
                    return fit
        return ask(self.transformers)

    def _by_headers(self, search: Search) -> Fit | None:
        if self.headers is None or (fit := search.best(self.headers)) is None:
            return None
        return fit if search.is_exact(fit) or self.headers.is_of(self.config) else None

    def _of_a_part(self, search: Search) -> Fit | None:
        """One tower may have been trained alone, as AutoModelForCausalLM takes the text side of a multimodal model."""
        parts = [replace(search, config=config, base_config=None) for config in self.config.parts()]
        fits = [fit for part in parts if (fit := self._by_transformers(part, part.best)) and not fit.comparison.faults]
        return replace(fits[0], is_of_a_part=True) if len(fits) == 1 else None


def _table_knows_the_rivals(fit: Fit, config: Config) -> bool:
    """To give up the config's own class, it must be certain that no other fits as well."""
    is_own = fit.architecture.name == config.class_name
    return is_own or all(_TABLE.describe(name, config) for name in _TABLE.classes(config))


def _may_be_another_class(fit: Fit, transformers: InstalledTransformers) -> bool:
    """Whether a misfit may only show that the config names a class of its own, which differs from the library's.

    It takes names that the library's class does not have. Beside the model, those excuse a head but no layer.
    """
    config, found = fit.config, fit.comparison
    if transformers.runs_own_code(config):
        return False
    if not config.has_own_code and config.class_name in ("", *transformers.classes(config)):
        return False
    known = fit.spelling.vocabulary.known
    removed = f"{fit.spelling.prefix.removed}."
    if found.is_misnamed or any(folded(name.removeprefix(removed)) not in known for name in found.unexpected):
        return True
    return bool(found.outside) and not any("#" in folded(name) for name in found.missing)
