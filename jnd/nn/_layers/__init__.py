"""The layers, in one file for each family."""
