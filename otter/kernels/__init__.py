"""Fast GPU and CPU routines. Each has an eager reference in `otter.model` or `otter.training`."""

import os

# The kernels were validated and timed with fused multiply-adds, which Triton plans to disable by default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
