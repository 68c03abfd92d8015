"""The check that an op works under `jit` and `vmap`, and leaves its input alone."""

import jax
import numpy as np

import jnd


def check_transforms(f, *args, **kwargs):
    """Compare `f` under `jit` and under `vmap` with eager calls.

    NumPy arrays and JAX keys among the arguments are traced and batched; all else is closed over.
    The batch holds the arrays as given and reversed, so valid indices stay valid.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, np.ndarray | jax.Array)}
    assert arrays, "there is nothing to trace"

    def call(replaced):
        args, kwargs = tree.unflatten([replaced.get(i, x) for i, x in enumerate(leaves)])
        return f(*args, **kwargs)

    def inputs(of_array, of_key):
        return {
            i: jnd.array(of_array(x)) if isinstance(x, np.ndarray) else of_key(x)
            for i, x in arrays.items()
        }

    def other_key(key):
        return jax.random.fold_in(key, 1)

    first, second = inputs(np.copy, lambda key: key), inputs(np.flip, other_key)
    batch = inputs(
        lambda x: np.stack([x, np.flip(x)]), lambda k: jax.numpy.stack([k, other_key(k)])
    )
    expected = call(first), call(second)
    # One program for both, since compiling is most of the cost.
    jitted, mapped = jax.jit(lambda one, many: (call(one), jax.vmap(call)(many)))(first, batch)

    _assert_same(jitted, expected[0], "jit")
    _assert_same(mapped, jax.tree.map(lambda *pair: np.stack(pair), *expected), "vmap")
    for i, x in arrays.items():
        if isinstance(x, np.ndarray):
            np.testing.assert_array_equal(first[i], jnd.array(x), err_msg="the input changed")


def _assert_same(got, want, what):
    assert jax.tree.structure(got) == jax.tree.structure(want), what
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(
            np.asarray(ours), np.asarray(theirs), 1e-4, 1e-5, err_msg=what, strict=True
        )
