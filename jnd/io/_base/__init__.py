"""What every format is built on: errors, limits, atomic writes, the byte reader, lazy arrays."""
