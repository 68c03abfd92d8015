"""For each entry of torch's `op_db`, the jnd call that takes the same arguments.

The calls only respell arguments. One that jnd lacks is passed on, so that jnd itself refuses it.
"""

import functools
import operator

import jnd

FUNCTIONAL = "nn.functional."


def respelled(f, *positional, **defaults):
    """`f` under torch's keywords, and with the names of the arguments that torch takes in order."""
    names = {"dim": "axis", "dims": "axis", "keepdim": "keepdims", "diagonal": "k"}
    names |= {"start_dim": "start_axis", "end_dim": "end_axis", "end": "stop"}

    def call(x, *args, **kwargs):
        if positional:
            args, kwargs = (), dict(zip(positional, args, strict=False)) | kwargs
        return f(x, *args, **defaults | {names.get(k, k): v for k, v in kwargs.items()})

    return call


def reduction(f, **defaults):
    def call(x, axis=None, **kwargs):
        if "unbiased" in kwargs:
            kwargs["correction"] = int(kwargs.pop("unbiased"))
        if kwargs.get("correction", 0) is None:
            kwargs["correction"] = 1
        # To torch's sums no axes means all of them, and to NumPy none.
        everything = axis in ((), []) and f not in (jnd.all, jnd.any)
        return f(x, axis=None if everything else axis, **kwargs)

    return respelled(call, "axis", "keepdims", **defaults)


def with_indices(f, index_of):
    return lambda x, dim, keepdim=False: [g(x, dim, keepdims=keepdim) for g in (f, index_of)]


def scaled(f):
    return lambda x, y, alpha=1: f(x, y if alpha == 1 else jnd.multiply(y, alpha))


def reflected(name):
    return lambda x, y: getattr(x, name)(y)


def diagonal(x, offset=0, dim1=-2, dim2=-1):
    return jnd.linalg.diagonal(jnd.moveaxis(x, (dim1, dim2), (-2, -1)), offset=offset)


def from_triangle(f):
    return lambda x, UPLO="L": f(x if UPLO == "L" else x.mT)


def matrix_norm(x, ord="fro", dim=(-2, -1), keepdim=False):
    norm = jnd.linalg.matrix_norm(jnd.moveaxis(x, dim, (-2, -1)), ord=ord, keepdims=keepdim)
    return jnd.moveaxis(norm, (-2, -1), dim) if keepdim else norm


def constant_pad(x, pad, value=0):
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return jnd.pad(x, *[(0, 0)] * (x.ndim - len(pairs)), *pairs, value=value)


def index_put(x, indices, values, accumulate=False):
    selection = x.at[tuple(indices)]
    return selection.add(values) if accumulate else selection.set(values)


def nonzero(x, as_tuple=False):
    return jnd.nonzero(x) if as_tuple else jnd.stack(jnd.nonzero(x), 1)


def searchsorted(x, values, out_int32=False, right=False, side=None, sorter=None):
    return jnd.searchsorted(x, values, side or ("right" if right else "left"), sorter)


def sort(x, **kwargs):
    return jnd.sort(x, **kwargs), jnd.argsort(x, **kwargs)


def unique(x, sorted=True, return_inverse=False, return_counts=False, dim=None):
    found = jnd.unique_all(x, **{} if dim is None else {"axis": dim})
    return (
        [found.values] + [found.inverse_indices] * return_inverse + [found.counts] * return_counts
    )


def solve(a, b):
    # To torch, but not to the standard, a `b` of this shape is a batch of vectors.
    vectors = b.shape == a.shape[:-1]
    return jnd.linalg.solve(a, b[..., None])[..., 0] if vectors else jnd.linalg.solve(a, b)


def matrix_rank(x, atol=None, **kwargs):
    return jnd.linalg.matrix_rank(x, **kwargs, **{} if atol is None else {"atol": atol})


def svd_view(result):
    u, s, vh = result
    k = s.shape[-1]
    return s, abs(u[..., :k]), (u[..., :k] * s[..., None, :]) @ vh[..., :k, :]


# What to compare of results that are only defined up to sign or phase, or not at all.
VIEWS = {
    "linalg.eig": lambda result: (result[0], abs(result[1])),
    "linalg.eigh": lambda result: (result[0], abs(result[1])),
    "linalg.svd": svd_view,
    "empty": lambda result: result[..., None][..., :0],
    "empty_like": lambda result: result[..., None][..., :0],
}

ALIASES = {
    "bitwise_not": "bitwise_invert",
    "broadcast_tensors": "broadcast_arrays",
    "cat": "concat",
    "clamp": "clip",
    "clone": "copy",
    "cumprod": "cumulative_prod",
    "cumsum": "cumulative_sum",
    "div.no_rounding_mode": "divide",
    "eq": "equal",
    "equal": "array_equal",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "max.binary": "maximum",
    "max.reduction_no_dim": "max",
    "min.binary": "minimum",
    "min.reduction_no_dim": "min",
    "movedim": "moveaxis",
    "mT": "matrix_transpose",
    "mul": "multiply",
    "mv": "matvec",
    "ne": "not_equal",
    "neg": "negative",
    "repeat": "tile",
    "repeat_interleave": "repeat",
    "split": "split_with_sizes",
    "true_divide": "divide",
    "unbind": "unstack",
}

CALLS = {
    **{name: reduction(getattr(jnd, name)) for name in ("all", "any", "argmax", "argmin")},
    **{name: reduction(getattr(jnd, name)) for name in ("count_nonzero", "logsumexp", "mean")},
    **{name: reduction(getattr(jnd, name)) for name in ("prod", "sum")},
    **{f"fft.{n}": getattr(jnd.fft, n) for n in jnd.fft.__all__ if n.endswith(("n", "2", "shift"))},
    **{
        f"__r{n}__": reflected(f"__r{n}__")
        for n in ("add", "sub", "mul", "mod", "pow", "matmul", "and", "or", "xor")
    },
    "__rdiv__": reflected("__rtruediv__"),
    "__getitem__": operator.getitem,
    "T": lambda x: x.T,
    "add": scaled(jnd.add),
    "sub": scaled(jnd.subtract),
    "amax": reduction(jnd.max),
    "amin": reduction(jnd.min),
    "argsort": respelled(jnd.argsort, "axis", "descending"),
    "constant_pad_nd": constant_pad,
    "diagonal": functools.partial(diagonal, dim1=0, dim2=1),
    "div.floor_rounding": lambda x, y, rounding_mode: x // y,
    "einsum": lambda operands, subscripts: jnd.einsum(subscripts, *operands),
    "index_put": index_put,
    "index_select": lambda x, dim, index: jnd.take(x, index.reshape(-1), dim),
    "linalg.diagonal": diagonal,
    "linalg.eigh": from_triangle(jnd.linalg.eigh),
    "linalg.eigvalsh": from_triangle(jnd.linalg.eigvalsh),
    "linalg.matrix_norm": matrix_norm,
    "linalg.matrix_rank": matrix_rank,
    "linalg.solve": solve,
    "linalg.vector_norm": reduction(jnd.linalg.vector_norm),
    "log_softmax": jnd.NDArray.log_softmax,
    "max.reduction_with_dim": with_indices(jnd.max, jnd.argmax),
    "meshgrid.list_of_tensors": lambda xs, indexing: jnd.meshgrid(*xs, indexing=indexing),
    "min.reduction_with_dim": with_indices(jnd.min, jnd.argmin),
    "nonzero": nonzero,
    "searchsorted": searchsorted,
    "sigmoid": jnd.NDArray.sigmoid,
    "softmax": jnd.NDArray.softmax,
    "sort": respelled(sort, "axis", "descending"),
    "std": reduction(jnd.std, correction=1),
    "std.unbiased": lambda x, unbiased: jnd.std(x, correction=int(unbiased)),
    "take_along_dim": lambda x, i, *dim: (
        jnd.take_along_axis(x, i, *dim) if dim else jnd.take(x, i.flatten())
    ),
    "tensordot": lambda x, y, dims: jnd.tensordot(x, y, dims),
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: jnd.topk(x, k, dim, largest),
    "trace": jnd.linalg.trace,
    "unique": unique,
    "var": reduction(jnd.var, correction=1),
    "var.unbiased": lambda x, unbiased: jnd.var(x, correction=int(unbiased)),
    "where": lambda x, condition, y: jnd.where(condition, x, y),
}

# Entries whose names are in jnd, but which mean something else.
HOMONYMS = """bfloat16 bool bincount cov gradient histogram ldexp linalg.lstsq logspace median
linalg.pinv.singular linalg.solve_triangular nanmedian select tril_indices triu_indices"""
# And those for which torch's gradient is no standard: one of many, or the less accurate.
NO_STANDARD = "linalg.norm.subgradients_at_zero logcumsumexp"
LEFT_OUT = {*HOMONYMS.split(), *NO_STANDARD.split()}


def counterpart(entry):
    """The jnd call for an entry of `op_db`, or None if jnd offers none."""
    if entry.name.startswith(FUNCTIONAL):
        return getattr(jnd.nn.functional, entry.name.removeprefix(FUNCTIONAL), None)
    if {entry.full_name, entry.name} & LEFT_OUT:
        return None
    for name in (entry.full_name, entry.name):
        if name in CALLS:
            return CALLS[name]
        namespace, _, short = ALIASES.get(name, name).rpartition(".")
        module = {"": jnd, "fft": jnd.fft, "linalg": jnd.linalg}.get(namespace)
        if module and short in module.__all__:
            return respelled(getattr(module, short))
    return None
