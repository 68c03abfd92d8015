"""The manual's recipes for other libraries of JAX, against answers that are known."""

import re

import jax
import numpy as np
import pytest

from tests.support.shared import ROOT

BLOCKS = re.findall(r"^```py\w*\n(.*?)^```", (ROOT / "docs/recipes.md").read_text(), re.M | re.S)


def recipe(library):
    """The names that the page's first block and the library's own leave behind."""
    pytest.importorskip(library)
    (code,), names = [block for block in BLOCKS if block.startswith(f"import {library}")], {}
    exec(BLOCKS[0] + code, names)
    return names


def test_diffrax():
    names = recipe("diffrax")
    solve_ivp = pytest.importorskip("scipy.integrate").solve_ivp
    weight, bias = (np.float64(x) for x in jax.tree.leaves(names["field"]))

    def total(shift):
        def velocity(t, y):
            return np.tanh(weight @ y + bias + shift)

        return solve_ivp(velocity, (0, 1), np.ones(2), rtol=1e-10, atol=1e-12).y[:, -1].sum()

    expected = [(total(step) - total(-step)) / 2e-4 for step in 1e-4 * np.eye(2)]
    np.testing.assert_allclose(names["grads"][0].bias, expected, rtol=1e-3)


def test_distrax():
    rewards = recipe("distrax")["history"]["reward"]
    assert rewards[0] < 0.7 and rewards[-1] > 0.9


def test_numpyro():
    np.testing.assert_allclose(recipe("numpyro")["line"].weight, np.ones((1, 6)), atol=0.05)
