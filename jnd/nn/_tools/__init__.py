"""Functions of whole models: state dicts, editing, freezing, summaries and Flax."""
