"""Platform lowerings on bare JAX arrays, in torch's layouts.

A kernel trusts its arguments: the ops above it have checked them. Each has a plain form, which is
XLA's own primitive, and may have CPU forms chosen by static shape. Gradients are shaped with
`custom_jvp` rather than `custom_vjp`, so forward mode and higher derivatives keep working: the
tangent rule is written so that its transpose is the fast backward pass.

A kernel that works on a few samples at a time uses `batch.in_pieces`, which keeps a sharded batch
sharded.
"""
