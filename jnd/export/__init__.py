"""Models as StableHLO files, which plain JAX runs without jnd, or as ONNX files."""

from jnd.export._program import load, lower, save

__all__ = ["load", "lower", "save"]
