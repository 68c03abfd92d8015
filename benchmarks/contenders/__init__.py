"""Each library's way to run a network of `benchmarks.networks`.

A module has `inference(layers, x)` and `training(layers, x, labels)`. Each returns a dict of
forms by name, and a form is a function with no arguments that does the work once, waits for it,
and returns the logits or the loss. Training is by AdamW.
"""

LEARNING_RATE, WEIGHT_DECAY = 1e-4, 1e-2
