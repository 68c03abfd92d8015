"""Speed measurements. `python -m benchmarks` compares jnd with Flax, Equinox and torch."""
