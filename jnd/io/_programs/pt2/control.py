"""The ops of an exported program that run graphs: branches, loops and regions."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnd.io._programs.aten.autocast import Autocast
from jnd.io._programs.aten.promotion import dtype_of
from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.table import Function, Kind, aten
from jnd.io._programs.aten.tensor import Tensor, bare, held, tensors
from jnd.io._programs.pt2.graph import Graph


def _on_arrays(run: Run, graph: Graph, closed: Sequence[Any]) -> Function:
    """The graph as a function of bare arrays, which come before the `closed` inputs."""
    values = held(list(closed))  # Read outside, so that no view keeps a value of the inner trace.
    return lambda *arrays: bare(graph(run, tensors([*arrays, *values])))


@aten("higher_order::cond", Kind.DIRECT)
def _cond(run: Run, pred: Any, on_true: Graph, on_false: Graph, operands: Sequence[Any]) -> Any:
    test = bare(pred)
    if not isinstance(test, jax.core.Tracer):
        return (on_true if test else on_false)(run, operands)
    branches = (_on_arrays(run, graph, operands) for graph in (on_true, on_false))
    return tensors(lax.cond(test.reshape(()) != 0, *branches))


@aten("higher_order::while_loop", Kind.DIRECT)
def _while_loop(run: Run, test: Graph, body: Graph, carried: Any, closed: Sequence[Any]) -> Any:
    goes_on, step = _on_arrays(run, test, closed), _on_arrays(run, body, closed)
    state = list(bare(carried))
    # While the condition is known, loop in Python: that obeys the step limit and has a gradient.
    while not isinstance(more := goes_on(*state)[0], jax.core.Tracer):
        if not more:
            return tensors(state)
        state = step(*state)
    return tensors(lax.while_loop(lambda s: goes_on(*s)[0].reshape(()), lambda s: step(*s), state))


@aten("higher_order::scan", Kind.DIRECT)
def _scan(run: Run, body: Graph, start: Sequence[Tensor], xs: Any, closed: Sequence[Any]) -> Any:
    step = _on_arrays(run, body, closed)

    def split(carry: list[Any], x: list[Any]) -> tuple[Any, Any]:
        outputs = step(*carry, *x)
        return outputs[: len(start)], outputs[len(start) :]

    carry, stacked = lax.scan(split, list(bare(start)), list(bare(xs)))
    return tensors([*carry, *stacked])


@aten("higher_order::map_impl", Kind.DIRECT)
def _map(run: Run, body: Graph, xs: Sequence[Tensor], closed: Sequence[Any]) -> Any:
    return _scan(run, body, [], xs, closed)


@aten("higher_order::wrap_with_set_grad_enabled", Kind.DIRECT)
def _with_grad_mode(run: Run, enabled: bool, body: Graph, *inputs: Any) -> Any:
    before, run.grad_enabled = run.grad_enabled, enabled
    outputs = body(run, inputs)
    run.grad_enabled = before
    return outputs


@aten("higher_order::wrap_with_autocast", Kind.DIRECT)
def _autocast(run: Run, device: str, dtype: Any, enabled: bool, cached: Any, *rest: Any) -> Any:
    body, *inputs = rest
    default = jnp.bfloat16 if device == "cpu" else jnp.float16
    region = Autocast(device, dtype_of(dtype, default)) if enabled else None
    with run.autocasting(device in body.devices, region):
        return body(run, inputs)
