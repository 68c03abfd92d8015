"""Writing ONNX, checking it, and running it in ONNX Runtime."""

import io

import jax
import numpy as np
import pytest

from jnd import export

onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])


class Written:
    """A model's ONNX file, which is called like the model and gives a list of arrays."""

    def __init__(self, model, *inputs, **options):
        (file := io.BytesIO()).name = "model.onnx"
        export.save(file, model, *inputs, **options)
        self.proto = onnx.load_from_string(file.getvalue())
        onnx.checker.check_model(self.proto, full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(file.getvalue(), settings)
        self.ops = {node.op_type for node in self.proto.graph.node}

    def __call__(self, *args, **kwargs):
        names = [each.name for each in self.session.get_inputs()]
        given = dict(zip(names, jax.tree.leaves(args), strict=False)) | kwargs
        return self.session.run(None, {name: np.asarray(x) for name, x in given.items()})


def assert_all_close(got, want, tolerance=2e-4):
    for ours, theirs in zip(got, jax.tree.leaves(want), strict=True):
        theirs = np.asarray(theirs.detach() if hasattr(theirs, "detach") else theirs)
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)
