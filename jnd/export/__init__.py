"""Models as StableHLO files, which plain JAX runs without jnd."""

from jnd.export._program import load, lower, save

__all__ = ["load", "lower", "save"]
