"""torch's own operator samples, saved and run.

    python -m tests.io.programs.op_samples FORM [SAMPLES [DTYPE [OP...]]]

It prints each op that differs from torch or fails, and then the ops that were refused at load. A
mismatch or a failure that `KNOWN` does not explain makes it exit with 1.
"""

import sys
import warnings
from collections import Counter
from io import BytesIO

import tests.conftest  # noqa: F401  # Makes compilation quick, so it comes before JAX.

# isort: split
import jax

from jnd import io
from tests.io.programs.saving import Call, arrays, assert_same_outputs, flat, save
from tests.support.reference import torch

_UNDEFINED = ("empty", "new_empty", "resize", "bfloat16")
# Where a difference is no fault, by op and dtype.
KNOWN = {
    ("nn.functional.batch_norm", "float32"): "an input of shape (0,) is refused",
    ("linalg.eigh", "float32"): "the sign of each vector is a free choice",
    ("kthvalue", "int64"): "torch leaves open which of equal elements it picks",
    ("topk", "int64"): "torch leaves open which of equal elements it picks",
}


def outcome(op, sample, form):
    """One of "same", "unsaved" and "random". Anything else raises."""
    leaves, tree = torch.utils._pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return tuple(flat(op.op(*args, **kwargs)))

    try:
        inputs = [leaves[i].contiguous().clone() for i in places]
        expected = function(*(x.clone() for x in inputs))
        data, inputs = save(Call(function), inputs, form), arrays(inputs)
    except Exception:
        return "unsaved"
    model = io.load_model(BytesIO(data))
    try:
        ours = jax.jit(model)(*inputs)
    except ValueError as error:
        if "draws random" in str(error):
            return "random"
        if "depends on the values" not in str(error):
            raise
        ours = model(*inputs)
    assert_same_outputs(ours, expected, 1e-3)
    return "same"


def main(form, count="3", dtype_name="float32", *names):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    tally, refused, dtype = Counter(), set(), getattr(torch, dtype_name)
    for op in op_db:
        wanted = op.name in names if names else not op.name.startswith(_UNDEFINED)
        if not wanted or dtype not in op.supported_dtypes("cpu"):
            continue
        samples = list(op.sample_inputs("cpu", dtype))
        for sample in samples[:: -max(len(samples) // int(count), 1)][: int(count)]:
            try:
                tally[outcome(op, sample, form)] += 1
            except io.UnsupportedOps as error:
                tally["refused"] += 1
                refused.update(error.ops)
                break
            except Exception as error:
                kind = "wrong" if isinstance(error, AssertionError) else "failed"
                tally["known" if (op.full_name, dtype_name) in KNOWN else kind] += 1
                cause = " ".join(str(error).split())[:170]
                print(op.full_name, type(error).__name__, cause, sample.summary()[:230], flush=True)
                break
    print(dict(tally), *sorted(refused))
    return not tally["same"] or tally["wrong"] + tally["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
