"""--exclude, --include and --rename.

A pattern acts on the stored names if it matches any of them, and otherwise on the published ones. It never acts on
both: an exclusion must not catch a tensor that was only then given the excluded one's name.
"""

from collections.abc import Iterable
from dataclasses import replace

from fsdpconv.codes import Code
from fsdpconv.errors import AmbiguousError
from fsdpconv.matching.match import Match
from fsdpconv.names.naming import Naming
from fsdpconv.names.patterns import match_all, matching, parse_rename, rename_all
from fsdpconv.notes import Notes
from fsdpconv.options import Options
from fsdpconv.readers.wrappers import uniquely
from fsdpconv.tensors.lazy import Tensors
from fsdpconv.weights import Weights


class Patterns:
    """Applies the user's patterns, and remembers those that have matched nothing yet."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.include, self.exclude, self.rename = options.include, options.exclude, options.rename
        self.left_out: Tensors = {}
        self._included: set[str] = set()
        """The stored names that some includes have matched, while others wait for the published names."""

    def exclude_stored(self, weights: Weights) -> Weights:
        excluded, unused = match_all(self._options.exclude, weights.tensors)
        self.exclude = tuple(glob for glob in self.exclude if glob in unused)
        return self._leave_out(weights, excluded)

    def apply_to_stored(self, weights: Weights) -> Weights:
        weights = self.exclude_stored(weights)
        included, self.include = match_all(self.include, weights.tensors)
        if self.include:  # What those will select is not known yet, so nothing can be left out.
            self._included = {origin for name in included for origin in weights.origins_of(name)}
            new_names, _ = rename_all(self.rename, weights.tensors)
            if not included and not match_all(self.include, new_names.values())[0]:
                return weights  # They are for published names, and renaming comes after selecting.
        elif self._options.include:
            weights = self._leave_out(weights, weights.tensors.keys() - included)
        return self._renamed(weights)

    def apply_to_published(self, weights: Weights, notes: Notes) -> Weights:
        left_out, unused_excludes = match_all(self.exclude, weights.tensors)
        included, unused_includes = match_all(self.include, weights.tensors)
        if self.include:
            others = weights.tensors.keys() - included
            left_out |= {name for name in others if self._included.isdisjoint(weights.origins_of(name))}
        weights = self._renamed(self._leave_out(weights, left_out))
        if self._options.selects and not weights.tensors:
            raise AmbiguousError(
                "--include and --exclude leave no tensor. `fsdpconv inspect --tensors` lists the names."
            )
        unused_renames = [parse_rename(rule)[0].pattern for rule in self.rename]
        for option, unused in (("include", unused_includes), ("exclude", unused_excludes), ("rename", unused_renames)):
            for pattern in unused:
                notes.report(Code.UNUSED_OPTION, f"--{option} '{pattern}' matches no tensor.")
        return weights

    def publish_left_out(self, naming: Naming) -> None:
        self.left_out = naming.to_published(self.left_out).tensors

    def selected(self, tensors: Tensors) -> Tensors:
        """By the stored names alone, for a job that cannot get as far as the published ones."""
        included = match_all(self.include, tensors)[0] if self.include else tensors.keys()
        wanted = included - match_all(self.exclude, tensors)[0]
        return {name: tensor for name, tensor in tensors.items() if name in wanted}

    def _leave_out(self, weights: Weights, names: set[str]) -> Weights:
        self.left_out |= {name: tensor for name, tensor in weights.tensors.items() if name in names}
        return weights.without(names)

    def _renamed(self, weights: Weights) -> Weights:
        if not self.rename:
            return weights
        self.left_out = {new: self.left_out[old] for old, new in rename_all(self.rename, self.left_out)[0].items()}
        new_names, self.rename = rename_all(self.rename, weights.tensors)
        tensors = uniquely((old, new, weights.tensors[old]) for old, new in new_names.items())
        return weights.remade(tensors, {new: (old,) for old, new in new_names.items() if new != old})


def excuse_unselected(match: Match, stored_naming: Naming, options: Options) -> Match:
    """A tensor that the checkpoint lacks is not missing if --include or --exclude would have left it out anyway."""
    found = match.comparison
    if not (found.missing_keys and options.selects):
        return match

    def spellings(names: Iterable[str]) -> dict[str, dict[str, list[str]]]:
        """For each of the class's names in memory: the tensors that it is published as, each by all its names."""
        published = match.published(names)
        stored = stored_naming.stored_names(name for each in published.values() for name in each)
        return {name: {one: [name, one, *stored[one]] for one in each} for name, each in published.items()}

    def matches(globs: Iterable[str], names: list[str]) -> bool:
        return any(matching(glob, names) for glob in globs)

    def explains_what_is_there(globs: Iterable[str]) -> bool:
        present = spellings(match.keys.in_memory.tensors.keys() & match.architecture.parameters.keys())
        return all(any(matches(globs, names) for names in pieces.values()) for pieces in present.values())

    # A --rename cannot be undone, so the includes may be for names that we cannot spell. Then they excuse nothing.
    includes = options.include if options.include and explains_what_is_there(options.include) else ("*",)

    def is_selected(names: list[str]) -> bool:
        return matches(includes, names) and not matches(options.exclude, names)

    # To leave out one expert does not excuse the lack of another in its stack.
    unselected = {
        name
        for name, pieces in spellings(found.missing_keys).items()
        if not any(is_selected(names) for piece, names in pieces.items() if piece not in match.loose_pieces)
        and not all(map(is_selected, pieces.values()))
    }
    missing = [name for name in found.missing_keys if name not in unselected]
    left_out = found.left_out + [name for name in found.missing_keys if name in unselected]
    found = replace(found, missing_keys=missing, left_out=left_out, is_misnamed=found.is_misnamed and bool(missing))
    return replace(match, comparison=found)
