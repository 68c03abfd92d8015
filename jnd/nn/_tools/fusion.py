"""Joining each convolution of a traced model with the steps that follow it.

It works on the traced program, not on layers, so it finds the pattern whatever code wrote it.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from jnd._kernels.convolution import Filtering
from jnd._kernels.dispatch import Kernel, kernel_p
from jnd._kernels.fused import FusedConv
from jnd._kernels.norm import StoredNorm
from jnd._ops import activation
from jnd._ops.elementwise import add

# For each activation op: its name in the native kernel, and the call that the kernel reproduces.
_ACTIVATIONS: dict[str, tuple[str, Callable[[jax.Array], jax.Array]]] = {
    "relu": ("relu", lambda x: activation.relu(x).data),
    "relu6": ("relu6", lambda x: activation.relu6(x).data),
    "hardtanh": ("relu6", lambda x: activation.hardtanh(x, 0.0, 6.0).data),
    "silu": ("silu", lambda x: activation.silu(x).data),
    "gelu": ("gelu", lambda x: activation.gelu(x).data),
    "hardswish": ("hardswish", lambda x: activation.hardswish(x).data),
}


def with_fused_convolutions(run: Callable[[], Any]) -> Any:
    """`run()`. Outside `jit` and its kin there is no program to rewrite, and it is just called."""
    if not isinstance(lax.iota("int32", 1), jax.core.Tracer):
        return run()
    leaves: list[Any] = []
    tree: Any = None

    def traced() -> list[Any]:
        nonlocal leaves, tree
        leaves, tree = jax.tree.flatten(run())
        return [x for x in leaves if isinstance(x, jax.core.Tracer)]

    program: Any = jax.make_jaxpr(traced)()
    steps = _fused(program.jaxpr.eqns, program.jaxpr.outvars)
    results = iter(jaxpr_as_fun(program.replace(jaxpr=program.jaxpr.replace(eqns=steps)))())
    return tree.unflatten([next(results) if isinstance(x, jax.core.Tracer) else x for x in leaves])


def _fused(given: list[JaxprEqn], outputs: list[Any]) -> list[JaxprEqn]:
    steps: dict[int, JaxprEqn] = dict(enumerate(given))
    readers = collections.defaultdict(list)
    for i, values in enumerate([*(step.invars for step in given), outputs]):
        for value in values:
            if isinstance(value, Var):
                readers[value].append(i)

    for start, first in enumerate(given):
        conv, operands = _kernel_in(first)
        if not isinstance(conv, Filtering):
            continue
        kernel, chain = FusedConv(conv, biased=len(operands) > 2), [start]
        # A value that anything else reads has to be written out, and ends the chain.
        while len(after := readers[value := given[chain[-1]].outvars[0]]) == 1:
            free = after[0] < len(given) and steps.get(after[0]) is given[after[0]]
            if not free or not (grown := _grown(kernel, given[after[0]], value)):
                break
            kernel, operands, chain = grown[0], operands + grown[1], chain + after
        if len(chain) > 1:
            last = given[chain[-1]]
            for i in chain[:-1]:
                del steps[i]
            (step,) = _trace(jax.jit(kernel), operands)
            steps[chain[-1]] = step.replace(
                invars=operands, outvars=last.outvars, source_info=first.source_info
            )
    return list(steps.values())


def _grown(kernel: FusedConv, step: JaxprEqn, value: Var) -> tuple[FusedConv, list[Any]] | None:
    """`kernel` with `step` joined on, and the operands that this adds, if the order allows it."""
    if kernel.activation or len(step.outvars) != 1 or step.outvars[0].aval != value.aval:
        return None
    name = step.params.get("name")
    if name in _ACTIVATIONS and _is_call_of(_ACTIVATIONS[name][1], step):
        return dataclasses.replace(kernel, activation=_ACTIVATIONS[name]), []
    if kernel.adds:
        return None
    if step.primitive is lax.add_p or (name == "add" and _is_call_of(add, step)):
        others = [x for x in step.invars if x is not value]
        return (
            (dataclasses.replace(kernel, adds=True), others)
            if others[0].aval == value.aval
            else None
        )
    norm, operands = _kernel_in(step)
    if isinstance(norm, StoredNorm) and not kernel.norm and operands[0] is value:
        return dataclasses.replace(kernel, norm=norm), operands[1:]
    return None


def _kernel_in(step: JaxprEqn) -> tuple[Kernel | None, list[Any]]:
    """The kernel and its operands, if `step` is a compiled op that only calls one."""
    if step.primitive.name == "jit" and len(inner := step.params["jaxpr"].jaxpr.eqns) == 1:
        body = step.params["jaxpr"].jaxpr
        outside = dict(zip(body.invars, step.invars, strict=True))
        direct = all(isinstance(x, Var) and x in outside for x in inner[0].invars)
        if inner[0].primitive is kernel_p and direct and body.outvars == inner[0].outvars:
            return _with_precision(inner[0]), [outside[x] for x in inner[0].invars]
    return None, []


def _with_precision(step: JaxprEqn) -> Kernel | None:
    """The step's kernel, unless the model asked for a precision of its own there."""
    usual = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return step.params["kernel"] if step.params["precision"] == usual else None


def _is_call_of(op: Callable[..., Any], step: JaxprEqn) -> bool:
    """Whether `step` computes what `op` does. A user's function may have the same name."""
    if len(step.invars) != (2 if op is add else 1):
        return False
    return _text(_trace(op, step.invars)[-1].params["jaxpr"]) == _text(step.params.get("jaxpr"))


_text = functools.lru_cache(256)(str)


def _trace(f: Callable[..., Any], operands: list[Any]) -> list[JaxprEqn]:
    return list(jax.make_jaxpr(f)(*(x.aval for x in operands)).eqns)
