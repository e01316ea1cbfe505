"""Names with gaps: `{layer}` within a step stands for a number, and one `*` for any steps, or none.

>>> Template("*.layers.{n}.mlp.weight").match("model.layers.3.mlp.weight")
{'*': 'model', 'n': '3'}
"""

from functools import lru_cache

from fsdpconv.regexes import regex

Gaps = dict[str, str]
_ANY = "*"
_WILDCARD = (_ANY, "", "")
# Digits or a {gap}. With one class for the first character, re finds them twice as fast.
_NUMBER = regex(r"([0-9{](?:(?<=\{)\w+\}|(?<!\{)[0-9]*))")
split = _NUMBER.split
"""A name or template as its words and its numbers in turn."""


@lru_cache(1 << 14)
def folded(name: str) -> str:
    """A name or template with every number masked. A model has many names, but few of these."""
    return _NUMBER.sub("#", name)


class Template:
    def __init__(self, text: str) -> None:
        # Each step as its fixed start, the name of the gap that follows, if any, and its fixed end.
        parts = (step.partition("{") for step in text.split("."))
        self._steps = [(stem, *rest.partition("}")[::2]) for stem, _, rest in parts]
        self.numbers = [gap for _, gap, _ in self._steps if gap]
        """The names of the numbered gaps, in order."""
        self.has_wildcard = _WILDCARD in self._steps
        numbered = list(enumerate(split(text)))[1::2]
        self._gaps = [(place, part[1:-1]) for place, part in numbered if part[0] == "{"]
        self._fixed = [(place, part) for place, part in numbered if part[0] != "{"]

    def match_numbers(self, parts: list[str]) -> Gaps | None:
        """As `match`, for a `split` name that is known to have the same words."""
        for place, number in self._fixed:
            if parts[place] != number:
                return None
        gaps = {}
        for place, gap in self._gaps:
            if not (number := parts[place]).isdigit():
                return None
            gaps[gap] = number
        return gaps

    def match(self, name: str) -> Gaps | None:
        steps = name.split(".")
        if self.has_wildcard and len(steps) + 1 >= len(self._steps):
            first = self._steps.index(_WILDCARD)
            stop = first + len(steps) - len(self._steps) + 1
            steps[first:stop] = [".".join(steps[first:stop])]
        if len(steps) != len(self._steps):
            return None
        gaps = {}
        for (stem, gap, end), step in zip(self._steps, steps, strict=True):
            if gap:
                gaps[gap] = number = step[len(stem) : len(step) - len(end)]
                if not (step.startswith(stem) and step.endswith(end) and number.isascii() and number.isdigit()):
                    return None
            elif stem == _ANY:
                gaps[_ANY] = step
            elif stem != step:
                return None
        return gaps

    def fill(self, gaps: Gaps) -> str:
        steps = [
            gaps[_ANY] if stem == _ANY else stem + gaps[gap] + end if gap else stem for stem, gap, end in self._steps
        ]
        return ".".join(step for step in steps if step)
