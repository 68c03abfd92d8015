"""jnd against torch's own operator samples. Run it all with `python -m tests.parity`."""
