import os

# Nearly all the suite's time is compilation of tiny programs, and most of that is LLVM's.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("OMP_NUM_THREADS", "1")
