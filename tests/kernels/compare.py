"""Holding a float32 op, and its derivatives, to the same op in float64 torch."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.reference import torch


def draws(count):
    """Seeds for the native form, and a third as many for XLA's, which compile slowly."""
    count *= int(os.environ.get("JND_TEST_DRAWS", "1"))
    shares = {"native": count, "portable": -(-count // 3), "plain": -(-count // 6)}
    cases = [(form, seed) for form, share in shares.items() for seed in range(share)]
    return pytest.mark.parametrize("form, seed", cases, indirect=["form"])


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_near(got, want, tolerance=1e-4):
    """Within a share of the largest finite value. NaN and infinity must be in the same places."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        b = b.detach().numpy() if isinstance(b, torch.Tensor) else np.asarray(b)
        assert a.shape == b.shape
        largest = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(np.float64(a), b, rtol=0, atol=tolerance * largest)


def compiled(f, *args, native):
    """`f(*args)` in a new program, which must call the native library if `native` says so."""
    lowered = jax.jit(lambda *args: f(*args)).lower(*args)
    assert native is None or ("@jnd_kernel" in lowered.as_text()) == native
    return lowered.compile()(*args)


def _doubles(arrays):
    return tuple(torch.tensor(np.float64(x), requires_grad=True) for x in arrays)


def check(form, ours, theirs, *arrays, gradients=True, has_native=True, tolerance=1e-4):
    """The value and the gradients."""
    tensors = _doubles(arrays)
    want = theirs(*tensors)
    cotangent = normal(np.random.default_rng(1), *want.shape)

    def both(cotangent, *arrays):
        y, pull = jax.vjp(lambda *each: jnp.asarray(ours(*each)), *arrays)
        return (y, *pull(cotangent.astype(y.dtype))) if gradients else y

    if gradients:
        want = want, *torch.autograd.grad(want, tensors, torch.tensor(np.float64(cotangent)))
    native = form == "native" if has_native else None
    assert_near(compiled(both, cotangent, *arrays, native=native), want, tolerance)


def check_transforms(form, ours, theirs, *arrays):
    """`jvp`, second derivatives both ways, and `vmap` outside and inside a gradient."""
    rng, every = np.random.default_rng(2), tuple(range(len(arrays)))
    tangents = tuple(normal(rng, *x.shape) / 4 for x in arrays)
    others = tuple(x + t for x, t in zip(arrays, tangents, strict=True))

    def f(*each):
        return jnp.asarray(ours(*each))

    def transformed(arrays, tangents, others):
        grad = jax.grad(lambda *each: jnp.sin(f(*each)).sum(), every)
        pairs = [jnp.stack(pair, -1) for pair in zip(arrays, others, strict=True)]
        first_only = jax.vmap(f, (-1, *[None] * len(arrays[1:])))
        return (
            jax.jvp(f, arrays, tangents)[1],
            jax.jvp(grad, arrays, tangents)[1],
            jax.vjp(grad, *arrays)[1](tangents),
            [y[1] for y in jax.vmap(grad, -1)(*pairs)],
            jax.grad(lambda *each: jnp.sin(first_only(*each)[0]).sum(), every[1:] or 0)(
                pairs[0], *arrays[1:]
            ),
        )

    def loss(*each):
        return theirs(*each).sin().sum()

    at, along, moved = map(_doubles, (arrays, tangents, others))
    curvature = torch.autograd.functional.vhp(loss, at, along)[1]
    grads = torch.autograd.grad(loss(*at), at)
    want = (
        torch.autograd.functional.jvp(theirs, at, along)[1],
        curvature,
        curvature,
        torch.autograd.grad(loss(*moved), moved),
        grads[1:] or torch.stack([grads[0], 0 * grads[0]], -1),
    )
    got = compiled(transformed, arrays, tangents, others, native=form == "native")
    assert_near(got, want, 5e-4)
