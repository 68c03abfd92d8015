import numpy as np
import pytest

import jnd
from jnd import nn
from jnd.training import predict
from tests.training.runs import LABELS, ROWS, drawn, in_batches, mlp


@pytest.mark.parametrize("data", [ROWS, jnd.array(ROWS), (ROWS, LABELS), in_batches()])
def test_predict_gives_the_models_output_in_inference(data):
    got = predict(model := drawn(mlp), data, batch_size=8)
    assert isinstance(got, jnd.NDArray)
    np.testing.assert_allclose(got, model(ROWS), atol=1e-6)


def test_predict_with_pytrees():
    model = nn.Sequential(lambda d: {"z": d["b"] + 1, "pair": tuple(d.values())})
    got = predict(model, {"b": ROWS, "a": LABELS}, batch_size=4)
    assert list(got) == ["z", "pair"]
    np.testing.assert_array_equal(got["z"], ROWS + 1)
    np.testing.assert_array_equal(got["pair"][1], LABELS)


def test_predict_refuses_an_output_without_a_batch_axis():
    with pytest.raises(ValueError, match=r"one row a sample.*shape \(16,\)"):
        predict(nn.Sequential(lambda x: x.sum(0)), ROWS)
