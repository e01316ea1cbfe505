"""Asks the authorities in turn, cheapest first, how some tensors fit the model of a config."""

from fsdpconv.fit.authorities import BaseHeaders, BuiltInTable, InstalledTransformers
from fsdpconv.fit.fit import Fit
from fsdpconv.fit.search import Search
from fsdpconv.model.quantization import quantized_modules


def find_fit(search: Search, installed: InstalledTransformers, base_label: str) -> Fit | None:
    """None if nobody knows the model."""
    config = search.config
    fit = _by_table(search)
    if fit and search.is_good(fit):
        return fit
    observed = search.best(installed)
    # transformers 4 does not know the names that 5 trains under, so it overrules the table only if it is content.
    if observed and (fit is None or _is_current(observed) or search.is_good(observed)):
        fit = observed
    if fit and (search.is_good(fit) or _is_of_the_named_class(fit, search, observed)):
        return fit
    # The config names a class of its own, which may differ from any of the library's.
    if search.base and not quantized_modules(search.base):
        return search.best(BaseHeaders(search.base, base_label, config))
    return None


def _by_table(search: Search) -> Fit | None:
    """Code beside the config may be an older twin of one of the library's classes, but only under that one's name."""
    table, config = BuiltInTable(), search.config
    if config.has_own_code and config.class_name not in table.classes(config):
        return None
    return search.best(table)


def _is_current(fit: Fit) -> bool:
    return not fit.architecture.source.startswith("transformers 4")


def _is_of_the_named_class(fit: Fit, search: Search, observed: Fit | None) -> bool:
    config = search.config
    if config.has_own_code:
        return fit is observed
    return not config.class_name or config.class_name in fit.authority.classes(config)
