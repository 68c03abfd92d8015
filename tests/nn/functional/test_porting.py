"""Cases reduced from public reports of ports that silently differed from torch."""

import builtins
import json

import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from tests.support.shared import SHARED, shared

PATH = SHARED / "cases/porting.json"
NAMES = [case["name"] for case in json.loads(PATH.read_text())] if PATH.exists() else ["absent"]


def decoded(value):
    if not isinstance(value, dict):
        return value
    return np.array(value["data"], value["dtype"]).reshape(value["shape"])


@pytest.mark.parametrize("name", NAMES)
def test_case(name):
    cases = json.loads(shared("cases/porting.json").read_text())
    (case,) = [case for case in cases if case["name"] == name]
    args = {key: decoded(value) for key, value in case["args"].items()}

    def run():
        if case["op"].startswith("jnd."):
            return getattr(jnd, case["op"].removeprefix("jnd."))(*args.values())
        return getattr(F, case["op"])(**args)

    if error := case["expected"].get("raises"):
        with pytest.raises(getattr(builtins, error), match=r"out of range|jax_enable_x64"):
            run()
        return
    result = run()
    results = result if isinstance(result, tuple) else (result,)
    for got, want in zip(results, case["expected"].values(), strict=True):
        np.testing.assert_allclose(np.asarray(got), decoded(want), 1e-5, 1e-6, strict=True)
