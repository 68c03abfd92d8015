"""Comparison with torch in one line: values, dtypes and gradients."""

import zlib

import jax
import numpy as np
import pytest

import jnd

torch = pytest.importorskip("torch")


def randn(*shape, seed=0):
    """Normal float32 values, the same for the same shape and seed."""
    rng = np.random.default_rng([zlib.crc32(repr(shape).encode()), seed])
    return rng.standard_normal(shape).astype(np.float32)


def assert_close(ours, theirs, tol=1e-4, what=""):
    """Compare shape, dtype (64-bit narrowed) and values. NaN equals NaN."""
    if isinstance(theirs, torch.Tensor):
        theirs = theirs.detach().resolve_conj().numpy()
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape, what
    assert ours.dtype == jax.dtypes.canonicalize_dtype(theirs.dtype), what
    np.testing.assert_allclose(ours, theirs, rtol=tol, atol=tol, err_msg=what)


def same_as_torch(ours, theirs, *args, tol=1e-4, grad=True, **kwargs):
    """Call both functions with the same arguments, and compare results and gradients.

    NumPy arrays among the arguments become arrays of each library, and the float ones are
    differentiated under a random cotangent. Where torch's gradient is NaN, ours is free.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = [i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)]
    floats = [i for i in arrays if grad and leaves[i].dtype.kind == "f"]

    def call(f, replaced):
        args, kwargs = tree.unflatten([replaced.get(i, leaf) for i, leaf in enumerate(leaves)])
        return f(*args, **kwargs)

    tensors = {i: torch.tensor(leaves[i].copy(), requires_grad=i in floats) for i in arrays}
    expected = _tensors_in(call(theirs, tensors))
    live = [k for k, out in enumerate(expected) if out.requires_grad]
    cotangents = [randn(*expected[k].shape, seed=k + 1) for k in live]

    @jax.jit
    def run(fixed, varied):
        def forward(varied):
            outs = jax.tree.leaves(call(ours, fixed | varied))
            return [outs[k] for k in live], outs

        _, pull, outs = jax.vjp(forward, varied, has_aux=True)
        return outs, pull(cotangents)[0]

    fixed = {i: jnd.NDArray(leaves[i]) for i in arrays if i not in floats}
    outs, grads = run(fixed, {i: jnd.NDArray(leaves[i]) for i in floats})
    for k, (out, want) in enumerate(zip(outs, expected, strict=True)):
        assert_close(out, want, tol, f"output {k}")
    if live:
        torch.autograd.backward([expected[k] for k in live], list(map(torch.tensor, cotangents)))
    for i in floats:
        want = np.zeros_like(leaves[i]) if tensors[i].grad is None else tensors[i].grad.numpy()
        assert_close(np.where(np.isnan(want), want, grads[i]), want, tol, f"gradient {i}")


def _tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [] if value is None else [t for item in value for t in _tensors_in(item)]
