"""`jnd doctor`: what is installed, and whether the default device computes what the CPU does."""
