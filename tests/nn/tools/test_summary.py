import jax

import jnd
from jnd import nn


def test_a_scan_is_opened_and_each_activation_counts_once():
    def block(key):
        return nn.Sequential(nn.Linear(4, 4, key=key), nn.Identity(), nn.ReLU())

    blocks = [nn.Remat(block(key)) for key in jax.random.split(jax.random.key(0), 3)]
    x = jax.ShapeDtypeStruct((5, 4), jnd.bfloat16)
    whole, shallow = (nn.summary(nn.Scan(blocks), x, depth=depth) for depth in (None, 1))
    rows = {row.path: (row.flops, row.activation_bytes) for row in whole.rows}
    assert rows["2.0"] == (2 * 5 * 4 * 4, 40) and rows["2.2"] == (0, 40)
    assert rows["1"] == (160, 80) and rows[""] == (480, 240)
    assert [row.path for row in shallow.rows] == ["", "0", "1", "2"]
    assert shallow.activation_bytes == 240
