"""`make device`: the checks, the benchmark and the core tests on the default device, in one report.

Each `with_*` module has `resnet(work, half)` and `gpt(work, half)`. They return a function that
takes one step of AdamW, waits for it and returns the loss. The weights are float32, and `half`
makes the arithmetic bfloat16.
"""
