"""Each operation against torch's, and against its own inverse."""

import doctest
import random

import pytest
import torch

import fsdpconv
from fsdpconv.names import ops, templates
from fsdpconv.names.rules import Table, rule
from fsdpconv.tensors.computed import Constant
from fsdpconv.tensors.dtypes import F32
from tests.support.common import raw

WHOLE = torch.arange(4 * 12 * 6, dtype=torch.float32).view(4, 12, 6)
GROUPED = WHOLE.view(4, 2, 6, 6)
# The rule's operations, and what torch makes of WHOLE.
CASES = {
    "split": ([ops.Split(1)], dict(zip("ab", WHOLE.chunk(2, 1), strict=True))),
    "split last": ([ops.Split(-1, (2, 1))], dict(zip("ab", WHOLE.split([4, 2], -1), strict=True))),
    "split by groups": (
        [ops.Split(1, (2, 1), groups=2)],
        {"a": GROUPED[:, :, :4].flatten(1, 2), "b": GROUPED[:, :, 4:].flatten(1, 2)},
    ),
    "transpose": ([ops.Transpose(0, 2)], {"a": WHOLE.transpose(0, 2)}),
    "permute": ([ops.Permute(2, axis=1)], {"a": GROUPED[:, :, [0, 2, 4, 1, 3, 5]].flatten(1, 2)}),
    "permute one": (
        [ops.Split(2), ops.Permute(1, slots=(1,))],
        {"a": WHOLE[:, :, :3], "b": WHOLE[[0, 2, 1, 3], :, 3:]},
    ),
    "fold": ([ops.Fold(0, (4, -1)), ops.Unfold(1, (-1, 2))], {"a": WHOLE.view(48, 3, 2)}),
    "unstack": ([ops.Unstack(1), ops.Transpose()], {f"a.{n}": WHOLE[:, n].T for n in range(12)}),
    "unstack twice": (
        [ops.Unstack(), ops.Unstack(1), ops.Split(0)],
        {f"{x}.{m}.{n}": WHOLE[m, :, n].chunk(2)[x == "b"] for x in "ab" for m in range(4) for n in range(6)},
    ),
}


def lazy(tensor):
    return Constant(raw(tensor), F32, tuple(tensor.shape))


def assert_reads_as(found, expected, rng):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert found[name].shape == tensor.shape and found[name].read() == raw(tensor)
        start, stop = sorted(rng.randint(0, tensor.numel()) for _ in range(2))
        assert found[name].read(start, stop - start) == raw(tensor)[4 * start : 4 * stop]


@pytest.mark.parametrize("case", CASES)
def test_a_rule_equals_torch_and_its_inverse_undoes_it(case):
    operations, expected = CASES[case]
    gaps = "".join(f".{{gap{depth}}}" for depth in range(next(iter(expected)).count(".")))
    forward = rule("*.whole", [f"*.{slot}{gaps}" for slot in dict.fromkeys(name[0] for name in expected)], *operations)
    expected, rng = {f"x.{name}": tensor for name, tensor in expected.items()}, random.Random(case)
    assert_reads_as(Table([forward]).translate({"x.whole": lazy(WHOLE)}).tensors, expected, rng)
    back = Table([forward.inverse()]).translate({name: lazy(tensor) for name, tensor in expected.items()})
    assert_reads_as(back.tensors, {"x.whole": WHOLE}, rng)
    assert sorted(back.sources["x.whole"]) == sorted(expected)


@pytest.mark.parametrize("absent", ["e.1.a", "e.0.a e.0.b"])
def test_tensors_are_joined_only_if_all_are_there(absent):
    table = Table([rule(["e.{n}.a", "e.{n}.b"], "fused", ops.Join(0), ops.Stack())])
    tensors = {name: lazy(WHOLE) for name in ("e.0.a", "e.0.b", "e.1.a", "e.1.b") if name not in absent}
    translation = table.translate(tensors)
    assert translation.tensors == tensors and sorted(translation.incomplete) == sorted(tensors)


@pytest.mark.parametrize(
    "operation", [ops.Split(1, (2, 3)), ops.Permute(4, axis=1), ops.Transpose(0, 3), ops.Expect((4, -1, 5))]
)
def test_a_shape_that_does_not_suit_the_rule_is_reported(operation):
    translation = Table([rule("whole", ["a", "b"], operation)]).translate({"whole": lazy(WHOLE)})
    assert translation.mismatched == list(translation.tensors) == ["whole"]


def test_the_first_rule_takes_a_name_and_two_cannot_end_with_one():
    table = Table([rule("a.0.w", "first"), rule("a.{n}.w", "b.{n}"), rule("*.w", "other.*")])
    tensors = dict.fromkeys(("a.0.w", "a.10.w", "a.x.w", "w"), lazy(WHOLE))
    assert list(table.translate(tensors).tensors) == ["first", "b.10", "other.a.x", "other"]
    with pytest.raises(fsdpconv.AmbiguousError, match=r"a\.10\.w and b\.10 would both"):
        table.translate(tensors | {"b.10": lazy(WHOLE)})


def test_the_templates_example():
    assert doctest.testmod(templates) == (0, 1)
