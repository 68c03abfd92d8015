"""torch's ops on JAX arrays: one table, for TorchScript and for exported programs."""

from jnd.io._programs.aten import (
    attention,
    creation,
    fourier,
    indexing,
    linalg,
    losses,
    network,
    pointwise,
    pooling,
    quantised,
    queries,
    random,
    recurrent,
    reduction,
    shaping,
    views,
    vision,
)
from jnd.io._programs.aten.dispatch import apply, is_supported, may_alias, writes
from jnd.io._programs.aten.table import qualified, register

# Importing these modules fills the table.
FAMILIES = (
    *(attention, creation, fourier, indexing, linalg, losses, network, pointwise, pooling),
    *(quantised, queries, random, recurrent, reduction, shaping, views, vision),
)

__all__ = ["apply", "is_supported", "may_alias", "qualified", "register", "writes"]
