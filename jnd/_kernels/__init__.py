"""The ops whose best form depends on the platform, on bare JAX arrays in torch's layouts.

Each is a `dispatch.Kernel`. A kernel trusts its arguments: the ops above it have checked them.
"""

from jnd._kernels import transforms  # noqa: F401  # Gives kernels their derivative and vmap rules.
