"""Builds a model from numbers that remember how they were computed, which gives each size as a formula."""

import math
import operator
import re
import sys
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

_SECTION = "_traced_section"
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.randn, torch.rand, torch.full}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}


@dataclass
class Trace:
    """What one build has shown."""

    read: dict[str, object] = field(default_factory=dict)
    """The fields that the constructors looked at, with their values. One that is absent is None."""
    compared: dict[str, set] = field(default_factory=lambda: defaultdict(set))
    """The fields that were tested, and for text, against what."""
    sizes: dict[int, tuple] = field(default_factory=dict)
    """By storage: the tensor, which is kept alive, and the sizes that it was made with."""


_trace = Trace()


def formula_of(number):
    return getattr(number, "formula", None) or repr(number)


def _bracketed(number):
    return f"({formula_of(number)})"


def traced(value, formula, fields=()):
    number = (Int if isinstance(value, int) else Float)(value)
    number.formula, number.fields = formula, frozenset(fields)
    return number


def _plain(number):
    return int.__add__(number, 0) if isinstance(number, int) else float.__add__(number, 0.0)


class _Number:
    def __deepcopy__(self, memo):
        return self

    def _apply(self, name, function):
        return traced(function(_plain(self)), f"{name}({self.formula})", self.fields)

    def __ceil__(self):
        return self._apply("ceil", math.ceil)

    def __floor__(self):
        return self._apply("floor", math.floor)

    def __round__(self, digits=None):
        return self._apply("round", round) if digits is None else round(_plain(self), digits)

    def _tested(self):
        for name in self.fields:
            _trace.compared[name] |= set()

    def __bool__(self):
        self._tested()
        return bool(_plain(self))


def _arithmetic(name, reflected):
    def method(self, other):
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        value = getattr(operator, name)(_plain(left), _plain(right))
        if not isinstance(value, int | float):
            return value
        formula = f"{_bracketed(left)}{_OPERATORS[name]}{_bracketed(right)}"
        return traced(value, formula, self.fields | getattr(other, "fields", frozenset()))

    return method


def _comparison(name):
    def method(self, other):
        if not isinstance(other, int | float):
            return NotImplemented
        self._tested()
        return getattr(operator, name)(_plain(self), _plain(other))

    return method


for _name in _OPERATORS:
    setattr(_Number, f"__{_name}__", _arithmetic(_name, reflected=False))
    setattr(_Number, f"__r{_name}__", _arithmetic(_name, reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Number, f"__{_name}__", _comparison(_name))
_Number.__hash__ = lambda self: hash(_plain(self))


class Int(_Number, int):
    pass


class Float(_Number, float):
    pass


class _TracingIntType(type):
    def __instancecheck__(cls, value):
        return isinstance(value, int)

    def __call__(cls, *arguments):
        if arguments and isinstance(arguments[0], Float):
            return arguments[0]._apply("int", int)
        return arguments[0] if arguments and isinstance(arguments[0], Int) else int(*arguments)


class _TracingInt(metaclass=_TracingIntType):
    """Stands in for `int`, which always gives a plain number and so would lose the formula."""


@contextmanager
def _int_replaced():
    modules = [
        module for name, module in list(sys.modules.items()) if re.match(r"transformers\.models\..*\.modeling_", name)
    ]
    for module in modules:
        vars(module)["int"] = _TracingInt
    try:
        yield
    finally:
        for module in modules:
            vars(module).pop("int", None)


class Text(str):
    def __deepcopy__(self, memo):
        return self

    def __eq__(self, other):
        if type(other) is str:
            _trace.compared[self.field].add(other)
        return str.__eq__(self, other)

    def __ne__(self, other):
        return not self == other

    __hash__ = str.__hash__


def _wrapped(value, name, formula):
    if type(value) in (int, float):
        return traced(value, formula, [name])
    if type(value) is str:
        text = Text(value)
        text.field = name
        return text
    if type(value) in (list, tuple):
        return type(value)(_wrapped(item, name, f"{formula}[{index}]") for index, item in enumerate(value))
    return value


def sections_of(config, path=""):
    """A config and those inside it, by dotted path."""
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from sections_of(value, f"{path}.{key}" if path else key)


class _Sizes(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if function in _FACTORIES:
            given = (keywords or {}).get("size", arguments)
            given = given[0] if given and isinstance(given[0], list | tuple) else given
            if len(given) == result.ndim:
                formulas = [getattr(size, "formula", None) for size in given]
                _trace.sizes[result.untyped_storage()._cdata] = result, formulas
        return result


@contextmanager
def tracing(config):
    """Within the block, each field that is read from `config` remembers its name."""
    global _trace
    trace = _trace = Trace()
    for path, section in sections_of(config):
        vars(section)[_SECTION] = path
    original = PreTrainedConfig.__getattribute__

    def read(self, key):
        path = object.__getattribute__(self, "__dict__").get(_SECTION)
        if path is None or key.startswith("_") or key == "attribute_map":
            return original(self, key)
        key_meant = original(self, "attribute_map").get(key, key)
        name = f"{path}.{key_meant}" if path else key_meant
        try:
            value = original(self, key)
        except AttributeError:
            trace.read.setdefault(name, None)
            raise
        if key_meant in vars(self) or key == "num_labels" or not callable(value):
            trace.read.setdefault(name, value)
        is_computed = isinstance(getattr(type(self), key_meant, None), property) and key != "num_labels"
        return value if is_computed else _wrapped(value, name, name)

    PreTrainedConfig.__getattribute__ = read
    try:
        with _Sizes(), _int_replaced():
            yield trace
    finally:
        PreTrainedConfig.__getattribute__ = original


def sizes_of(tensor, trace):
    """A formula, or a plain number, for each axis."""
    made, formulas = trace.sizes.get(tensor.untyped_storage()._cdata, (None, None))
    if made is not None and made.shape == tensor.shape:
        return [formula or size for formula, size in zip(formulas, tensor.shape, strict=True)]
    # It was computed from another tensor. A size that has been seen with just one formula probably has that one.
    seen = defaultdict(set)
    for other, other_formulas in trace.sizes.values():
        for size, formula in zip(other.shape, other_formulas, strict=True):
            seen[size].add(formula)
    return [min(seen[size] - {None}, key=len) if size > 4 and seen[size] - {None} else size for size in tensor.shape]
