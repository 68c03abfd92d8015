"""Joining a traced program's products and norms with the steps that follow, for the CPU's kernels.

It does not look at layers, so it finds a pattern whatever code wrote it.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jnd._kernels.convolution import Filtering
from jnd._kernels.dispatch import Kernel, as_called, kernel_p
from jnd._kernels.fused import NormWithEpilogue, Step, SumAndNorm, WithEpilogue
from jnd._kernels.norm import ChannelNorm, RowNorm, StoredNorm
from jnd._kernels.packed import PackedLinear
from jnd._kernels.product import Product
from jnd._kernels.quantized import QuantizedProduct
from jnd._ops.activation import FUSIBLE, fusible
from jnd._ops.elementwise import add, multiply


@dataclasses.dataclass(frozen=True)
class _Seen:
    """An equation that reads the result of a product, which has the type `result`."""

    product: Kernel
    result: Any
    # The name of the jnd op that it calls, or its kernel; and its other operands.
    op: Any
    others: list[Any]
    reads_first: bool
    shape: tuple[int, ...]  # The result may have been reshaped since.

    def has_operand_like_result(self) -> bool:
        return len(self.others) == 1 and _type(self.others[0]) == (self.shape, self.result.dtype)

    def has_row_vector(self) -> bool:
        row = self.result.shape[-1:]
        fits = len(self.others) == 1 and self.others[0].aval.shape == row == self.shape[-1:]
        return fits and not isinstance(self.product, Filtering)


def _bias(seen: _Seen) -> Step | None:
    return Step(add, ("bias",)) if seen.op == "add" and seen.has_row_vector() else None


def _scale(seen: _Seen) -> Step | None:
    return Step(multiply, ("scale",)) if seen.op == "multiply" and seen.has_row_vector() else None


def _batch_norm(seen: _Seen) -> Step | None:
    fits = isinstance(seen.op, StoredNorm) and isinstance(seen.product, Filtering)
    if not (fits and seen.reads_first and seen.shape == seen.result.shape):
        return None
    return Step(seen.op, ("mean", "variance", "norm_weight", "norm_bias"), (("eps", seen.op.eps),))


def _residual(seen: _Seen) -> Step | None:
    return (
        Step(_add, ("residual",)) if seen.op == "add" and seen.has_operand_like_result() else None
    )


def _activation(seen: _Seen) -> Step | None:
    if seen.op not in FUSIBLE or not all(isinstance(x, Literal) for x in seen.others):
        return None
    leak = [("leak", float(x.val)) for x in seen.others]
    return Step(_Activate(seen.op, *(x for _, x in leak)), (), (("activation", seen.op), *leak))


def _gate(seen: _Seen) -> Step | None:
    is_gate = seen.op == "multiply" and seen.has_operand_like_result()
    return Step(_multiply, ("gate",)) if is_gate else None


def _late_residual(seen: _Seen) -> Step | None:
    return (step := _residual(seen)) and dataclasses.replace(
        step, settings=(("late_residual", True),)
    )


# What may follow a product, in the order in which the native epilogue works. Any may be missing.
_EPILOGUE = (_bias, _scale, _batch_norm, _residual, _activation, _gate, _late_residual)
_AFTER_NORM = (_residual, _activation)


def _add(y: jax.Array, other: jax.Array) -> Any:
    return add(y, other.reshape(y.shape))


def _multiply(y: jax.Array, other: jax.Array) -> Any:
    return multiply(y, other.reshape(y.shape))


@dataclasses.dataclass(frozen=True)
class _Activate:
    name: str
    leak: float | None = None

    def __call__(self, y: jax.Array) -> Any:
        return fusible(self.name)(y, *[self.leak] * (self.leak is not None))


def rewritten(program: Any, norms_only: bool) -> Any:
    """A closed jaxpr with every pattern in it joined into one kernel."""
    rewriter = _Rewriter(program.jaxpr.eqns, program.jaxpr.outvars)
    rewriter.join_channel_norms()
    if not norms_only:
        rewriter.join_the_rest()
    equations = [new for i, old in enumerate(rewriter.given) for new in rewriter.made.get(i, [old])]
    return program.replace(jaxpr=program.jaxpr.replace(eqns=equations))


class _Rewriter:
    """Replaces chains of equations by one each, at the place of the chain's last."""

    def __init__(self, equations: list[JaxprEqn], outputs: list[Any]) -> None:
        self.given = equations
        self.made: dict[int, list[JaxprEqn]] = {}
        self.readers = collections.defaultdict(list)
        for i, values in enumerate([*(equation.invars for equation in equations), outputs]):
            for value in values:
                if isinstance(value, Var):
                    self.readers[value].append(i)

    def join_channel_norms(self) -> None:
        for i, equation in enumerate(self.given):
            if i not in self.made and isinstance(op := _op_of(equation), ChannelNorm):
                self._join_epilogue(i, op, _AFTER_NORM, NormWithEpilogue)

    def join_the_rest(self) -> None:
        for i, equation in enumerate(self.given):
            op = _op_of(equation)
            if i not in self.made and isinstance(
                op, Filtering | Product | PackedLinear | QuantizedProduct
            ):
                has_bias = len(equation.invars) > 2 and not isinstance(op, QuantizedProduct)
                self._join_epilogue(i, op, _EPILOGUE[has_bias:], WithEpilogue)
        for i, equation in enumerate(self.given):
            if i not in self.made and _op_of(equation) == "add":
                self._join_norm(i)

    def _join_epilogue(
        self,
        start: int,
        product: Kernel,
        patterns: Sequence[Callable[[_Seen], Step | None]],
        kind: type[WithEpilogue],
    ) -> None:
        first = self.given[start]
        steps: list[Step] = []
        operands, chain, joined = list(first.invars), [start], 1
        # A value that anything else reads has to be written out, and ends the chain.
        while (at := self._only_reader(value := self.given[chain[-1]].outvars[0])) is not None:
            equation, chain = self.given[at], [*chain, at]
            if _is_reshape(equation):
                continue
            others = [x for x in equation.invars if x is not value]
            seen = _Seen(
                product,
                first.outvars[0].aval,
                _op_of(equation),
                others,
                equation.invars[0] is value,
                _type(value)[0],
            )
            found = next(
                ((i, step) for i, pattern in enumerate(patterns) if (step := pattern(seen))), None
            )
            if found is None or list(map(_type, equation.outvars)) != [_type(value)]:
                break
            patterns = patterns[found[0] + 1 :]
            if "residual" in found[1].names:  # The native epilogue has only one.
                patterns = [each for each in patterns if each is not _late_residual]
            steps, joined = [*steps, found[1]], len(chain)
            operands += others[: len(found[1].names)]
        end = chain[joined - 1]
        if not steps or (waiting := self._dependents(start, end)) is None:
            return
        kernel, result = kind(product, len(first.invars), tuple(steps)), self.given[end].outvars[0]

        def joint(*arrays: jax.Array) -> Any:
            y, *others = kernel(*arrays)
            return y.reshape(_type(result)[0]), *others

        self._replace(
            [*waiting, *chain[:joined]], joint, operands, [result, *first.outvars[1:]], first
        )
        self.made[end] += [self.given[i] for i in waiting]

    def _dependents(self, start: int, end: int) -> list[int] | None:
        """The equations up to `end` that need a norm's statistics. None if they cannot wait."""
        needed, found = set(self.given[start].outvars[1:]), []
        for i in range(start + 1, end + 1) if needed else ():
            for equation in self.made.get(i, [self.given[i]]):
                if any(isinstance(x, Var) and x in needed for x in equation.invars):
                    if i == end or i in self.made or equation.effects:
                        return None
                    needed.update(equation.outvars)
                    found.append(i)
        return found

    def _join_norm(self, start: int) -> None:
        equation = self.given[start]
        (total,), after = equation.outvars, min(self.readers[equation.outvars[0]], default=None)
        if after is None or after == len(self.given) or after in self.made:
            return
        norm = self.given[after]
        alike = all(_type(x) == _type(total) for x in equation.invars)
        if alike and isinstance(op := _op_of(norm), RowNorm) and total not in norm.invars[1:]:
            operands = [*equation.invars, *norm.invars[1:]]
            self._replace([start, after], SumAndNorm(op), operands, [total, *norm.outvars], norm)

    def _only_reader(self, value: Var) -> int | None:
        at, *others = self.readers[value] or [len(self.given)]
        return None if others or at == len(self.given) or at in self.made else at

    def _replace(
        self,
        chain: list[int],
        f: Callable[..., Any],
        operands: list[Any],
        outputs: list[Any],
        like: JaxprEqn,
    ) -> None:
        with as_called(like.params["precision"]):
            (call,) = jax.make_jaxpr(jax.jit(f))(*(x.aval for x in operands)).eqns
        self.made |= {i: [] for i in chain}
        self.made[chain[-1]] = [
            call.replace(invars=operands, outvars=outputs, source_info=like.source_info)
        ]


def _op_of(equation: JaxprEqn) -> Any:
    """Its kernel, or the name of the jnd op that it calls. No user's function is so named."""
    if equation.primitive is kernel_p:
        return equation.params["kernel"]
    if equation.primitive in (lax.add_p, lax.mul_p):  # With a bare array on the left.
        return "add" if equation.primitive is lax.add_p else "multiply"
    package, _, name = str(equation.params.get("name")).partition(".")
    return name if package == "jnd" else None


def _is_reshape(equation: JaxprEqn) -> bool:
    if equation.primitive is lax.reshape_p:
        return equation.params["dimensions"] is None
    return equation.primitive is lax.squeeze_p or _op_of(equation) == "reshape"


def _type(value: Any) -> tuple[Any, Any]:
    return value.aval.shape, value.aval.dtype
