"""The array type and what every op is built from. Nothing here imports an op."""
