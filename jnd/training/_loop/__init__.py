"""`fit`: what runs on the host between steps."""
