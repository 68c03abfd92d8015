"""The ops of the `jnd` namespace, one family a file."""
