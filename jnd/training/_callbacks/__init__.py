"""The callback protocol, and the callbacks that come with jnd."""
