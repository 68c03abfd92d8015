"""Bringing a model over from torch and back, and finding where a port first goes wrong."""

from jnd._core.naming import publish
from jnd.porting._check import Difference, Report, check
from jnd.porting._from_torch import from_torch
from jnd.porting._to_torch import to_torch

__all__ = ["Difference", "Report", "check", "from_torch", "to_torch"]

publish(globals())
