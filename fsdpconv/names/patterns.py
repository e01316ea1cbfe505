"""The patterns of --include, --exclude, --rename and --keep-fp32."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from fsdpconv.errors import UsageError


def matching(glob: str, names: Iterable[str]) -> set[str]:
    return {name for name in names if name == glob or fnmatchcase(name, glob)}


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


def match_all(globs: Iterable[str], names: Collection[str]) -> tuple[set[str], tuple[str, ...]]:
    """The names that any of the globs match, and the globs that match none."""
    matched: set[str] = set()
    unused = []
    for glob in globs:
        found = matching(glob, names)
        matched |= found
        if not found:
            unused.append(glob)
    return matched, tuple(unused)


def rename_all(rules: Iterable[str], names: Iterable[str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """Each name's new name once every rule has had its turn, and the rules that matched nothing."""
    new_names = {name: name for name in names}
    unused = []
    for rule in rules:
        pattern, replacement = parse_rename(rule)
        if any(map(pattern.search, new_names.values())):
            new_names = {old: pattern.sub(replacement, new) for old, new in new_names.items()}
        else:
            unused.append(rule)
    return new_names, tuple(unused)
