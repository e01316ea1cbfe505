"""--include, --exclude and --rename."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from fsdpconv.errors import AmbiguousError, UsageError
from fsdpconv.notes import Notes
from fsdpconv.readers.wrappers import uniquely
from fsdpconv.tensors.lazy import Tensors


def matching(glob: str, tensors: Tensors) -> set[str]:
    return {name for name in tensors if name == glob or fnmatchcase(name, glob)}


def parse_rename(rule: str) -> tuple[re.Pattern[str], str]:
    old, separator, new = rule.rpartition("=")
    if not separator or not old:
        raise UsageError(f"--rename takes OLD=NEW, not {rule!r}.")
    try:
        pattern = re.compile(old)
        pattern.sub(new, "")
    except (re.error, IndexError) as error:
        raise UsageError(f"--rename {rule!r} is not a valid regular expression and replacement: {error}.") from error
    return pattern, new


class Edits:
    """Patterns act on the stored names. One that matches none of those gets a turn at the published names."""

    def __init__(self, include: Sequence[str], exclude: Sequence[str], rename: Sequence[str]) -> None:
        self._include, self._exclude = list(include), list(exclude)
        self._rename = [parse_rename(rule) for rule in rename]
        self._unused_excludes = set(exclude)
        self.selects = bool(include or exclude)

    @property
    def awaits_names(self) -> bool:
        """Whether a selection is still to be made, on the published names."""
        return bool(self._include)

    def exclude(self, tensors: Tensors) -> Tensors:
        dropped: set[str] = set()
        for glob in self._exclude:
            if names := matching(glob, tensors):
                dropped |= names
                self._unused_excludes.discard(glob)
        return {name: tensor for name, tensor in tensors.items() if name not in dropped} if dropped else tensors

    def apply(self, tensors: Tensors, *, last: bool) -> Tensors:
        tensors = self.exclude(tensors)
        if self._include:
            found = [matching(glob, tensors) for glob in self._include]
            if not all(found) and not last:
                return tensors
            kept = set().union(*found)
            self._include = [glob for glob, names in zip(self._include, found, strict=True) if not names]
            tensors = {name: tensor for name, tensor in tensors.items() if name in kept}
        for rule in list(self._rename):
            if any(map(rule[0].search, tensors)):
                self._rename.remove(rule)
                tensors = uniquely((name, rule[0].sub(rule[1], name), tensor) for name, tensor in tensors.items())
        return tensors

    def finish(self, tensors: Tensors, notes: Notes) -> None:
        if self.selects and not tensors:
            raise AmbiguousError(
                "--include and --exclude leave no tensor. `fsdpconv inspect --tensors` lists the names."
            )
        unused = [("--include", glob) for glob in self._include] + [
            ("--exclude", g) for g in sorted(self._unused_excludes)
        ]
        for option, pattern in unused + [("--rename", old.pattern) for old, _ in self._rename]:
            notes.warn(f"{option} '{pattern}' matches no tensor.")
