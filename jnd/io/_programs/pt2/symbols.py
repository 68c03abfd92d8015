"""The sizes and conditions of a dynamic export, which are SymPy and Python text. Never `eval`ed."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,  # In floats, so that a file cannot ask for a huge integer.
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.And: all,
    ast.Or: any,
}
_MATH = "sqrt log2 floor ceil trunc sin cos tan sinh cosh tanh asin acos atan"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Integer": int,
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": max,
    "Min": min,
    "max": max,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_float": float,
    "torch.sym_int": int,
    "torch._sym_sqrt": math.sqrt,
    "round": round,
    "min": min,
    "abs": abs,
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
}


def symbols_in(expression: str) -> set[str]:
    """The names of the symbols in SymPy text."""
    return set(re.findall(r"Symbol\('(\w+)'", expression))


def evaluate(expression: str, known: Mapping[str, int]) -> Any:
    """The value of `expression`, or None if it uses anything that is not known here."""
    try:
        return _value(ast.parse(expression, mode="eval").body, known)
    except (KeyError, SyntaxError, ArithmeticError, TypeError, ValueError):
        return None


def _value(node: ast.expr, known: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return known[name]
        case ast.Call(function, args):
            return _FUNCTIONS[ast.unparse(function)](*(_value(arg, known) for arg in args))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](_value(left, known), _value(right, known))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand, known))
        case ast.BoolOp(op, values):
            return _OPERATORS[type(op)](_value(value, known) for value in values)
        case ast.IfExp(test, chosen, otherwise):
            return _value(chosen if _value(test, known) else otherwise, known)
    return known[ast.unparse(node)]
