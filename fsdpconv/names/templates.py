"""Names with gaps: `{layer}` stands for a number, and one `*` for any steps, or none.

>>> Template("*.layers.{n}.mlp.weight").match("model.layers.3.mlp.weight")
{'*': 'model', 'n': '3'}
"""

Gaps = dict[str, str]
_ANY = "*"


def folded(name: str) -> str:
    """The name with every numbered step masked. A model has many names, but few of these."""
    return ".".join(["#" if step.isdigit() else step for step in name.split(".")])


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self._steps = text.split(".")
        self.numbers = [step[1:-1] for step in self._steps if step.startswith("{")]
        """The names of the numbered gaps, in order."""
        self.has_wildcard = _ANY in self._steps
        self.folded = ".".join("#" if step.startswith("{") or step.isdigit() else step for step in self._steps)

    def match(self, name: str) -> Gaps | None:
        steps = name.split(".")
        if self.has_wildcard:
            first = self._steps.index(_ANY)
            stop = first + len(steps) - len(self._steps) + 1
            if stop < first:
                return None
            steps[first:stop] = [".".join(steps[first:stop])]
        if len(steps) != len(self._steps):
            return None
        gaps = {}
        for wanted, step in zip(self._steps, steps, strict=True):
            if wanted == _ANY:
                gaps[_ANY] = step
            elif wanted.startswith("{") and step.isascii() and step.isdigit():
                gaps[wanted[1:-1]] = step
            elif wanted != step:
                return None
        return gaps

    def fill(self, gaps: Gaps) -> str:
        steps = [gaps[step.strip("{}")] if step == _ANY or step.startswith("{") else step for step in self._steps]
        return ".".join(step for step in steps if step)
