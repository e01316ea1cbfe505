"""Tensors that a checkpoint lacks, and that --include or --exclude would have left out anyway."""

from collections.abc import Iterable
from dataclasses import replace

from fsdpconv.matching.match import Match
from fsdpconv.names.patterns import match_all
from fsdpconv.options import Options
from fsdpconv.weights import Weights


def with_unselected_left_out(fit: Match, weights: Weights, options: Options) -> Match:
    found = fit.comparison
    if not (found.missing and options.selects):
        return fit
    spellings = _spellings(fit, weights, found.missing)
    unselected = {name for name, names in spellings.items() if match_all(options.exclude, names)[0]}
    # A --rename cannot be undone, so the patterns may be for names that these spellings lack. What is there tells.
    present = _spellings(fit, weights, fit.spelling.in_memory.tensors.keys() & fit.architecture.parameters.keys())
    if options.include and all(match_all(options.include, names)[0] for names in present.values()):
        unselected |= {name for name, names in spellings.items() if not match_all(options.include, names)[0]}
    missing = [name for name in found.missing if name not in unselected]
    left_out = found.left_out + [name for name in found.missing if name in unselected]
    is_misnamed = found.is_misnamed and bool(missing)
    return replace(fit, comparison=replace(found, missing=missing, left_out=left_out, is_misnamed=is_misnamed))


def _spellings(fit: Match, weights: Weights, names: Iterable[str]) -> dict[str, list[str]]:
    """For each name in memory, those that a pattern may be written for: the published and the stored ones."""
    published = fit.published(names)
    stored = weights.stored_names_for(name for each in published.values() for name in each)
    return {name: [name, *each, *(own for one in each for own in stored[one])] for name, each in published.items()}
