"""Gradients that a module defines itself, which `porting.from_torch` writes into an export.

It puts the backward code among the forward code, between two marks:

    cotangents = jnd::cotangents(ys)
    ...
    results = jnd::with_backward(ys, xs, cotangents, grads, owner, refusal)

The results are the `ys`, through which the `xs` get the `grads`. For a hook, the `xs` are the `ys`.
"""

import copy
from collections.abc import Sequence
from typing import Any

import jax

from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.table import Kind, aten
from jnd.io._programs.aten.tensor import Tensor, bare, tensors
from jnd.io._programs.pt2.graph import Graph, Name, Node, names_in
from jnd.nn._base.context import Context

_START, _END, _FOLDED = "jnd::cotangents", "jnd::with_backward", "higher_order::with_backward"


def fold(graph: Graph) -> None:
    """Move the code between each pair of marks to a graph of its own."""
    for node in graph.nodes:
        for inner in node.args:
            if isinstance(inner, Graph):
                fold(inner)
    while ends := [i for i, node in enumerate(graph.nodes) if node.op == _END]:
        start = max(i for i, node in enumerate(graph.nodes[: ends[0]]) if node.op == _START)
        _fold_one(graph, start, ends[0])


def _fold_one(graph: Graph, start: int, end: int) -> None:
    before, inside, after = (
        graph.nodes[:start],
        graph.nodes[start + 1 : end],
        graph.nodes[end + 1 :],
    )
    mark = graph.nodes[end]
    ys, xs, cotangents, grads, owner, refusal = mark.args
    own = {*cotangents, *ys, *_defined(inside)}
    used = dict.fromkeys(names_in([grads, *(node.used for node in inside)]))
    closed = [name for name in used if name not in own]
    backward = copy.copy(graph)
    backward.inputs, backward.nodes, backward.outputs = [*cotangents, *ys, *closed], inside, grads
    if max(backward.written_inputs(), default=0) >= len(cotangents):
        refusal = refusal or "it writes to a tensor of the forward pass"

    place = start
    if xs == ys:  # A hook applies to the uses that came before it too.
        place = next((i for i, node in enumerate(before) if set(ys) & set(node.used)), start)
        if _defined(before[place:]) & {*ys, *closed}:
            refusal = refusal or "it reads a value that is computed after its tensor is used"
    args = [backward, ys, xs, closed]
    if refusal:
        args = [f"{owner} could not be captured: {refusal}", ys, xs, []]
    folded = Node(_FOLDED, args, {}, [ys, *mark.outputs], mark.module)
    shared = _needed(inside, names_in([graph.outputs, *(node.used for node in after)]))
    graph.nodes = [*before[:place], folded, *before[place:], *shared, *after]


def _defined(nodes: list[Node]) -> set[Name]:
    return set(names_in([node.outputs[node.op == _FOLDED :] for node in nodes]))


def _needed(nodes: list[Node], names: list[Name]) -> list[Node]:
    """The nodes that these values come from. Later code may use a size that they worked out."""
    wanted, found = set(names), []
    for node in reversed(nodes):
        if wanted & _defined([node]):
            wanted.update(node.used)
            found.append(node)
    return found[::-1]


@aten(_FOLDED, Kind.DIRECT)
def _with_backward(
    run: Run, backward: Graph | str, ys: list[Tensor], xs: list[Tensor], closed: Sequence[Any]
) -> Any:
    """The results twice, since they take the names of the `ys` too."""
    saved = {i: x for i, x in enumerate(closed) if isinstance(x, Tensor) and not x.memory.static}
    known = [None if i in saved else _snapshot(x) for i, x in enumerate(closed)]
    dtypes = [x.dtype for x in xs]

    @jax.custom_vjp
    def attached(ys: Any, xs: Any, saved: Any) -> Any:
        return ys

    def forward(ys: Any, xs: Any, saved: Any) -> Any:
        results = attached(ys, xs, saved)
        return results, (results, saved)

    def pull(residuals: Any, cotangents: Any) -> Any:
        if isinstance(backward, str):
            raise ValueError(gradient_refusal(backward))
        results, saved = tensors(residuals)
        rest = [saved.get(i, x) for i, x in enumerate(known)]
        later = _Backward(Context.inference(), run.limits)
        with later.as_in_torch():
            grads = bare(backward(later, [*tensors(cotangents), *results, *rest]))
        return None, [grad.astype(dtype) for grad, dtype in zip(grads, dtypes, strict=True)], None

    attached.defvjp(forward, pull)
    results = tensors(attached(*bare((ys, xs, saved))))
    return results, results


class _Backward(Run):
    def key(self) -> jax.Array:
        raise ValueError(gradient_refusal("the module's backward code draws random numbers"))


def gradient_refusal(cause: str) -> str:
    """What to say to one who differentiates through backward code that the layer lacks."""
    return (
        f"this gradient would not be torch's, since {cause}. Freeze what comes before it, or write "
        "it with detach, as in `y.detach() + (x - x.detach())` for a straight-through gradient"
    )


def _snapshot(x: Any) -> Any:
    return x.copy() if isinstance(x, Tensor) else x
