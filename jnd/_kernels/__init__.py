"""The ops whose best form depends on the platform, on bare JAX arrays in torch's layouts.

Each is a `dispatch.Kernel`. A kernel trusts its arguments: the ops above it have checked them.
"""

from jnd._kernels.native import build

build.load_if_built()
