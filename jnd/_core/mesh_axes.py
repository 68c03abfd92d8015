"""The names of mesh axes that sharding rules, caches and kernels must agree on."""

# The axis that splits heads. Every other axis splits the batch.
HEADS_AXIS = "model"
