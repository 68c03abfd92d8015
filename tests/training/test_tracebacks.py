import traceback

import pytest

from jnd import nn
from jnd.training import evaluate, make_step, predict
from tests.training.runs import LABELS, ROWS, linear, run, start


class Wrong(nn.Layer):
    def __init__(self):
        self.head = linear()

    def __call__(self, x):
        return self.head(x[:, :5])


@pytest.mark.parametrize(
    "call",
    [
        lambda state: run(state=state, accumulate=2),
        lambda state: run(state=state, objective=lambda model, batch, ctx: model(batch[0]).sum()),
        lambda state: evaluate(state.model, (ROWS, LABELS)),
        lambda state: predict(state.model, ROWS),
        lambda state: make_step()(state, (ROWS, LABELS)),
    ],
)
def test_a_shape_mistake_shows_the_users_line_and_the_cause(call):
    with pytest.raises(ValueError, match=r"layer 'head' \(Linear\).*5") as caught:
        call(start(Wrong))
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert frames[-1].line == "return self.head(x[:, :5])"
    assert all("tests" in frame.filename for frame in frames)
    assert "".join(traceback.format_exception(caught.value)).count("\n") < 25
