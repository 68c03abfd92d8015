"""Saving a run as it goes, and taking it up again."""

# Released pickles look for the class here.
from jnd.training._checkpoints.options import Checkpoints as Checkpoints
