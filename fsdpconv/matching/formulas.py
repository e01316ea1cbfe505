"""The table's formulas over a config's fields, such as `num_attention_heads*head_dim` or `layer_types[i]=='conv'`.

They are Python expressions, of which only arithmetic and comparison are understood. Nothing is passed to eval.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

Lookup = Callable[[tuple[str, ...]], Any]
"""Gives the value of a field, by its path."""

NUMBERS = ("i", "j", "k", "l", "m", "n")
"""What formulas and templates call the first, second... number in a tensor's name."""

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: base**exponent if abs(exponent) < 64 else math.nan,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in (items or ()),
    ast.NotIn: lambda item, items: item not in (items or ()),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": int,
    "ceil": math.ceil,
    "floor": math.floor,
    "round": round,
    "max": max,
    "min": min,
}


class Unknown(Exception):
    """The config does not give the formula a value."""


@cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


@cache
def uses_numbers(formula: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id in NUMBERS for node in ast.walk(_parsed(formula)))


def evaluate(formula: str, lookup: Lookup, numbers: Mapping[str, int] | None = None) -> Any:
    try:
        return _Evaluator(lookup, numbers or {}).visit(_parsed(formula))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise Unknown from error


class _Evaluator(ast.NodeVisitor):
    def __init__(self, lookup: Lookup, numbers: Mapping[str, int]) -> None:
        self._lookup, self._numbers = lookup, numbers

    def generic_visit(self, node: ast.AST) -> Any:
        raise Unknown

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        return self._numbers[node.id] if node.id in self._numbers else self._lookup((node.id,))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        path, inner = [node.attr], node.value
        while isinstance(inner, ast.Attribute):
            path.insert(0, inner.attr)
            inner = inner.value
        if not isinstance(inner, ast.Name):
            raise Unknown
        return self._lookup((inner.id, *path))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return self.visit(node.value)[self.visit(node.slice)]

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        operands = self.visit(node.left), self.visit(node.right)
        if not all(isinstance(operand, int | float) for operand in operands):
            raise Unknown
        return _ARITHMETIC[type(node.op)](*operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.visit(node.operand)
        return not operand if isinstance(node.op, ast.Not) else -operand

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        values = (self.visit(value) for value in node.values)
        return all(values) if isinstance(node.op, ast.And) else any(values)

    def visit_Compare(self, node: ast.Compare) -> Any:
        return _COMPARISONS[type(node.ops[0])](self.visit(node.left), self.visit(node.comparators[0]))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self.visit(node.body if self.visit(node.test) else node.orelse)

    def visit_Call(self, node: ast.Call) -> Any:
        return _FUNCTIONS[getattr(node.func, "id", "")](*map(self.visit, node.args))
