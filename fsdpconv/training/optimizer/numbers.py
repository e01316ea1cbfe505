"""Which parameter each number stands for, where an optimizer's state has no names."""

from collections.abc import Mapping, Sequence

from fsdpconv.errors import AmbiguousError
from fsdpconv.tensors.lazy import Shape
from fsdpconv.training.optimizer.saved import Key, Saved

_MOST_STEPS = 1_000_000
_SEVERAL = "It only numbers its parameters, and those fit the model's shapes in more than one way."

# The last choice, as a key and a name, and those before it.
_Choices = tuple[Key, str, "_Choices"] | None


def assign(saved: Saved, parameters: Mapping[str, Shape]) -> dict[Key, str] | None:
    """Each group is taken to list its parameters in the model's order. Those in no group were frozen.

    None if the shapes fit in no way. Raises if they fit in several.
    """
    groups: Sequence[Sequence[Key]] = [group.members for group in saved.groups if group.members]
    shapes = {key: moments["exp_avg"].shape for key, moments in saved.moments.items()}
    total, steps = sum(map(len, groups)), 0
    # By how many of each group's members are placed: in how many ways, and one of them.
    ways: dict[Shape, tuple[int, _Choices]] = {(0,) * len(groups): (1, None)}
    for done, (name, shape) in enumerate(parameters.items(), 1):
        later: dict[Shape, tuple[int, _Choices]] = {}
        for placed, (count, choices) in ways.items():
            moves = [(placed, choices)] if total - sum(placed) <= len(parameters) - done else []
            for number, (members, position) in enumerate(zip(groups, placed, strict=True)):
                if position < len(members) and shapes.get(members[position], shape) == shape:
                    further = (*placed[:number], position + 1, *placed[number + 1 :])
                    moves.append((further, (members[position], name, choices)))
            for further, chosen in moves:
                later[further] = min(2, count + later.get(further, (0,))[0]), chosen
        ways, steps = later, steps + len(ways) * len(groups)
        if steps > _MOST_STEPS + len(parameters) * len(groups):
            raise AmbiguousError(_SEVERAL)
    count, choices = ways.get(tuple(map(len, groups)), (0, None))
    if count > 1:
        raise AmbiguousError(_SEVERAL)
    names: dict[Key, str] = {}
    while choices:
        key, name, choices = choices
        names[key] = name
    return names if count else None
