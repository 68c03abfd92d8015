"""Runs one entry of `op_db` in both libraries, and compares values and gradients."""

import inspect
import operator
import random
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db

import jnd
from tests.parity import layers
from tests.parity.entries import FUNCTIONAL, VIEWS, counterpart

ENTRIES = {entry.full_name: entry for entry in [*op_db, *layers.ENTRIES]}
PASS, REFUSED, MISSING, DIFFERENT = "pass", "refused", "missing", "different"
TOLERANCE = 1e-4
# Where torch updates running statistics in place, jnd returns them after its result.
STATEFUL = (FUNCTIONAL + "batch_norm", FUNCTIONAL + "instance_norm")
# Their samples give the weight before the indices, unlike the functions.
WEIGHT_FIRST = (FUNCTIONAL + "embedding", FUNCTIONAL + "embedding_bag")


class Verdict(NamedTuple):
    """How an entry fared. Its status is that of its worst sample, which `reason` is about."""

    name: str
    status: str
    passed: int
    samples: int
    random: bool
    reason: str


class Different(Exception):
    """jnd gave an answer, and it is not torch's."""


def is_listed(entry):
    """Whether the entry belongs in the report: all of `torch.nn`, and what else jnd offers."""
    offered = entry.name.startswith((FUNCTIONAL, layers.LAYER)) or counterpart(entry) is not None
    return offered and bool(entry.supported_dtypes("cpu"))


def judge(name, limit=None, ours=None):
    """Run the samples of an entry, or a seeded choice of `limit` of them."""
    entry = ENTRIES[name]
    ours = ours or (entry.ours if name.startswith(layers.LAYER) else counterpart(entry))
    reasons = {REFUSED: [], DIFFERENT: []}
    drew = False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = list(enumerate(_samples(entry)))
        if limit is not None:
            samples = random.Random(name).sample(samples, min(limit, len(samples)))
        for number, sample in samples:
            case = Case(entry, sample)
            drew |= case.drew
            try:
                if ours is not None:
                    case.check(ours)
            except Different as error:
                reasons[DIFFERENT].append(f"sample {number}: {error}")
            except Exception as error:
                first_line = str(error).partition("\n")[0]
                reasons[REFUSED].append(f"sample {number}: {type(error).__name__}: {first_line}")
    total = len(samples)
    if ours is None:
        return Verdict(name, MISSING, 0, total, drew, "")
    status = next((status for status in (DIFFERENT, REFUSED) if reasons[status]), PASS)
    passed = total - sum(map(len, reasons.values()))
    return Verdict(name, status, passed, total, drew, "\n".join(reasons.get(status, ())))


def judge_aloud(name):
    """`judge`, for a long run."""
    verdict = judge(name)
    jax.clear_caches()  # Thousands of compiled programs would exhaust the memory maps.
    print(f"{verdict.status:9} {verdict.passed:3}/{verdict.samples:<3} {name}", flush=True)
    for reason in verdict.reason.splitlines()[:3]:
        print(f"{'':18}{reason[:200]}", flush=True)
    return verdict


def _samples(entry):
    supported = entry.supported_dtypes("cpu")
    dtype = next(d for d in (torch.float32, torch.int64, torch.complex64) if d in supported)
    torch.manual_seed(0)
    differentiable = entry.supports_autograd and dtype == torch.float32
    return entry.sample_inputs("cpu", dtype, requires_grad=differentiable)


class Case:
    """One sample, with torch's answers."""

    def __init__(self, entry, sample):
        self.view = VIEWS.get(entry.name, lambda result: result)
        kwargs = {k: v for k, v in sample.kwargs.items() if k not in ("device", "requires_grad")}
        if kwargs.get("inplace") is False:
            del kwargs["inplace"]
        args = (sample.input, *sample.args)
        leaves, self.tree = jax.tree.flatten(
            _plain((args[::-1] if entry.name in WEIGHT_FIRST else args, kwargs))
        )
        # Copied first, since torch may write to its arguments.
        self.leaves = [_to_numpy(x) if isinstance(x, torch.Tensor) else x for x in leaves]
        self.varied = [i for i, x in enumerate(leaves) if getattr(x, "requires_grad", False)]
        self.x64 = any(x is torch.float64 or x is torch.int64 for x in leaves) or any(
            getattr(x, "dtype", None) is torch.float64 for x in leaves
        )
        for i in self.varied:
            leaves[i] = leaves[i].detach().requires_grad_()
        args, kwargs = self.tree.unflatten(leaves)
        self.stateful = entry.name in STATEFUL
        # Not `entry.op`, which may seed the generator and so hide that it draws.
        functional = entry.name.startswith(FUNCTIONAL)
        theirs = operator.attrgetter(entry.name)(torch) if functional else entry.op
        before = torch.get_rng_state()
        self.outputs = _arrays(self.view(theirs(*args, **kwargs)))
        self.drew = not torch.equal(before, torch.get_rng_state())
        if self.stateful:
            given = inspect.signature(theirs).bind(*args, **kwargs).arguments
            self.statistics = _arrays([given.get("running_mean"), given.get("running_var")])
        self._differentiate([leaves[i] for i in self.varied])

    def _differentiate(self, inputs):
        self.live = [k for k, y in enumerate(self.outputs) if getattr(y, "requires_grad", False)]
        outputs = [self.outputs[k] for k in self.live]
        generator = torch.Generator().manual_seed(0)
        self.cotangents = [
            torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in outputs
        ]
        try:
            self.gradients = torch.autograd.grad(
                outputs, inputs, self.cotangents, allow_unused=True
            )
        except (RuntimeError, ValueError):
            self.live, self.cotangents, self.gradients = [], [], []  # torch has no gradient.

    def check(self, ours):
        """Raise `Different` unless `ours` agrees. Of a random sample only shapes are compared."""
        with jax.enable_x64(self.x64):
            outputs, gradients = self._run(ours)
            expected = self.outputs
            if self.stateful and len(outputs) > 1:
                expected = expected + self.statistics
            if len(outputs) != len(expected):
                raise Different(f"{len(outputs)} results, where torch has {len(expected)}")
            for k, (got, want) in enumerate(zip(outputs, expected, strict=True)):
                _compare(f"result {k}", got, _to_numpy(want), values=not self.drew)
            for k, (got, want) in enumerate(zip(gradients, self.gradients, strict=True)):
                if want is not None and not self.drew:
                    want = _to_numpy(want)
                    # Where torch's gradient is NaN, ours is free.
                    _compare(f"gradient {k}", np.where(np.isnan(want), want, got), want)

    def _run(self, ours):
        fixed = list(map(_to_jnd, self.leaves))
        key = {name: jax.random.key(0) for name in _keyword_only(ours) if name.endswith("key")}

        def forward(varied):
            replaced = dict(zip(self.varied, varied, strict=False))
            args, kwargs = self.tree.unflatten([replaced.get(i, x) for i, x in enumerate(fixed)])
            return jax.tree.leaves(_plain(self.view(ours(*args, **kwargs, **key))))

        if not self.live:
            return forward([]), []

        def live(varied):
            outputs = forward(varied)
            return [outputs[k] for k in self.live], outputs

        @jax.jit
        def both(varied, cotangents):
            results, pull, outputs = jax.vjp(live, varied, has_aux=True)
            for y, cotangent in zip(results, cotangents, strict=True):
                _compare_types("result", y, cotangent)
            # torch's complex gradients are the conjugates of JAX's.
            return outputs, jax.tree.leaves(pull(list(map(jnp.conj, cotangents))))

        return both([fixed[i] for i in self.varied], list(map(_to_numpy, self.cotangents)))


def _keyword_only(f):
    return [p.name for p in inspect.signature(f).parameters.values() if p.kind is p.KEYWORD_ONLY]


def _plain(value):
    """`value` with every subclass of tuple, such as `torch.Size`, turned into a tuple."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def _arrays(value):
    return jax.tree.leaves(_plain(value))


def _to_numpy(x):
    if isinstance(x, torch.Tensor):
        if x.dtype == torch.bfloat16:
            return _to_numpy(x.float()).astype(jnd.bfloat16)
        return x.detach().resolve_conj().resolve_neg().numpy().copy()
    return np.asarray(x)


def _to_jnd(x):
    if isinstance(x, np.ndarray):
        return jnd.array(x)
    if isinstance(x, torch.dtype):
        return getattr(jnd, str(x).removeprefix("torch."))
    if isinstance(x, torch.nn.PairwiseDistance):
        return lambda a, b: jnd.nn.functional.pairwise_distance(a, b, x.norm, x.eps, x.keepdim)
    return x


def _compare_types(what, got, want):
    if got.shape != want.shape:
        raise Different(f"{what} has shape {got.shape}, where torch has {want.shape}")
    if jax.dtypes.canonicalize_dtype(got.dtype) != jax.dtypes.canonicalize_dtype(want.dtype):
        raise Different(f"{what} has dtype {got.dtype}, where torch has {want.dtype}")


def _compare(what, got, want, values=True):
    got = np.asarray(got)
    _compare_types(what, got, want)
    if not values:
        return
    if want.dtype.kind in "biu":
        agree = got == want
    else:
        # A small element of a sum carries the rounding of the large ones.
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        rtol = max(TOLERANCE, 2 * float(jnp.finfo(want.dtype).eps))
        agree = np.isclose(got, want, rtol, rtol * max(1, scale / 10), equal_nan=True)
    if not agree.all():
        raise Different(f"{what} has {got[~agree][0]}, where torch has {want[~agree][0]}")
