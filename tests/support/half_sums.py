"""Finding the long sums that a program takes in half precision, without running it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

import jnd
from jnd._kernels.dispatch import kernel_p

_SUMS = {"reduce_sum", "cumsum", "reduce_window_sum", "select_and_scatter_add", "scatter-add"}


def half_sums(jaxpr):
    """The names of the steps that add up more than a few terms in bfloat16."""
    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, [v.aval for v in eqn.invars]
        if name in _SUMS and operands[0].dtype == jnp.bfloat16:
            terms = math.prod(operands[0].shape[a] for a in eqn.params.get("axes", ()))
            if terms > 1 if name == "reduce_sum" else not eqn.params.get("unique_indices"):
                yield name
        if name == "scan" and eqn.params["reverse"]:  # Where the gradients of its constants add up.
            body, first = eqn.params["jaxpr"].jaxpr, eqn.params["num_consts"]
            for given, left in zip(body.invars[first:], body.outvars, strict=False):
                adds = [e for e in body.eqns if left in e.outvars and e.primitive.name == "add_any"]
                if any(given in e.invars for e in adds) and given.aval.dtype == jnp.bfloat16:
                    yield name
        inner = list(jaxprs_in_params(eqn.params))
        if eqn.primitive is kernel_p:
            forms = eqn.params["kernel"].plain, eqn.params["kernel"].portable
            inner = [jax.make_jaxpr(form)(*operands).jaxpr for form in forms]
        for each in inner:
            yield from half_sums(each)


def half_sums_of(f, *args, **kwargs):
    """Those in `f` and its gradients, also under a `vmap` that shares all arrays but the first."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    halves = {
        i: jnp.asarray(x, jnp.bfloat16)
        for i, x in enumerate(leaves)
        if isinstance(x, np.ndarray) and x.dtype.kind == "f"
    }
    if not halves:
        return []
    first = halves.pop(place := min(halves))

    def call(first, others):
        given = {i: jnd.array(x) for i, x in (others | {place: first}).items()}
        args, kwargs = tree.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
        return [y for y in jax.tree.leaves(f(*args, **kwargs)) if y.dtype.kind in "fV"]

    def gradients(f, *primals):
        outputs, pull = jax.vjp(f, *primals)
        return pull(outputs)

    def both(first, others):
        mapped = jax.vmap(call, (0, None))
        return gradients(call, first, others), gradients(mapped, jnp.stack([first] * 3), others)

    return list(half_sums(jax.make_jaxpr(both)(first, halves).jaxpr))
