"""Compiles the buffer's calls with the real TPU and GPU compilers, which need no device."""

import os

# Set before JAX is imported. Without them, libtpu may ask a cloud's metadata server where it is.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
