"""Rules for tensor parallelism: from globs of parameter names to partition specs."""

import fnmatch
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import jax
from jax.sharding import PartitionSpec

from jnd import nn
from jnd._core.array import NDArray
from jnd._core.mesh_axes import HEADS_AXIS
from jnd.nn._base.pytree import path_of

Rules: TypeAlias = Mapping[str, PartitionSpec]
# Rules in a form that can key a cache. Each entry of a spec is a tuple of axis names.
Table: TypeAlias = tuple[tuple[str, tuple[tuple[str, ...], ...]], ...]

# Linear layers that are split by their outputs, each of which feeds one that is split by its
# inputs. So the values between the two stay on their devices, and one sum joins the results.
_BY_OUTPUTS = (
    "q_proj k_proj v_proj query key value c_attn "
    "gate_proj up_proj c_fc fc1 linear1 intermediate.dense lm_head"
)
_BY_INPUTS = "o_proj out_proj proj c_proj down_proj fc2 linear2 output.dense"
_TOKEN_TABLES = "embed_tokens wte word_embeddings"


def transformer_rules(axis: str = HEADS_AXIS) -> dict[str, PartitionSpec]:
    """The `rules` that split jnd's transformers, and any with their names, along a mesh axis.

    Attention is split by heads, each perceptron by its hidden units, and token tables by rows. They
    cover the transformers of `jnd.models`, `nn.MultiheadAttention`, `nn.GroupedQueryAttention`,
    `nn.GatedMLP` and the `nn.Transformer` layers.

    Args:
        axis: The name of that axis.

    Returns:
        A dict from globs to partition specs. Put your own before it: `{...} | transformer_rules()`.

    >>> jnd.training.transformer_rules()["*.o_proj.weight"] == jax.P(None, "model")
    True
    """
    rows = [f"{layer}.{name}" for layer in _BY_OUTPUTS.split() for name in ("weight", "bias")]
    rows += [f"{layer}.weight" for layer in _TOKEN_TABLES.split()]
    rows += ["in_proj_weight", "in_proj_bias", *(f"{x}_proj_weight" for x in "qkv")]
    specs = dict.fromkeys(rows, PartitionSpec(axis))
    specs |= {f"{layer}.weight": PartitionSpec(None, axis) for layer in _BY_INPUTS.split()}
    return {start + name: spec for name, spec in specs.items() for start in ("*.", "")}


def table_of(rules: Rules | None, axes: Collection[str]) -> Table:
    """The argument `rules`, checked against the axes of the mesh."""
    if not isinstance(rules, Mapping | None):
        raise TypeError(
            'rules must be a dict such as {"*.fc1.weight": jax.P("model")}, or '
            f"training.transformer_rules(), got {rules!r:.80}"
        )
    table = []
    for glob, spec in (rules or {}).items():
        if not isinstance(glob, str) or not isinstance(spec, PartitionSpec):
            raise TypeError(f"rules must map globs to jax.P(...), got {glob!r}: {spec!r}")
        entries = tuple(each if isinstance(each, tuple) else (each,) * bool(each) for each in spec)
        if unknown := [name for entry in entries for name in entry if name not in axes]:
            raise ValueError(
                f"the rule for {glob!r} names the axis {unknown[0]!r}, but the mesh has "
                f'{tuple(axes)}. Make one such as jax.make_mesh((2, 4), ("batch", {unknown[0]!r}))'
            )
        table.append((glob, entries))
    return tuple(table)


def rule_for(table: Table, name: str) -> tuple[tuple[str, ...], ...]:
    """The spec of the first rule that matches `name`."""
    return next((spec for glob, spec in table if fnmatch.fnmatchcase(name, glob)), ())


def check_rules(table: Table, model: Any) -> None:
    """Raise if a rule is misspelt, or has more axes than an array of `model` that it matches."""
    if not table:
        return
    names = leaf_names(model)
    unused = [glob for glob, _ in table if not any(fnmatch.fnmatchcase(n, glob) for n in names)]
    # The ready rules cover several families, so any one model leaves most of them unused.
    ready = transformer_rules() if len(unused) < len(table) else {}
    if wrong := [glob for glob in unused if glob not in ready]:
        subject = f"the rule for {wrong[0]!r} matches no" if ready else "no rule matches an"
        raise ValueError(f"{subject} array of the model, whose names are such as {names[:6]}")
    for name, x in zip(names, jax.tree.leaves(model), strict=True):
        if len(spec := rule_for(table, name)) > len(shape := getattr(x, "shape", ())):
            raise ValueError(
                f"the rule for {name!r} has {len(spec)} axes, but its shape is {shape}"
            )


def leaf_names(tree: Any) -> list[str]:
    """A name for each leaf. In a model, or an optimiser's copy of one, it is the state dict key."""

    def names(path: Any, node: Any) -> list[str]:
        if not isinstance(node, nn.Layer):
            return [jax.tree_util.keystr(path, simple=True, separator=".")] * _count(node)
        held = jax.tree.leaves_with_path(node, is_leaf=lambda x: not isinstance(x, nn.Layer))
        return [
            path_of(node, tuple(key.name for key in route))
            for route, array in held
            for _ in range(_count(array))
        ]

    parts = jax.tree.leaves_with_path(tree, lambda x: isinstance(x, nn.Layer | NDArray))
    return [name for path, node in parts for name in names(path, node)]


def _count(node: Any) -> int:
    return len(jax.tree.leaves(node))
