"""Data on its way to a step: cut into batches, read ahead, and placed on the devices."""
