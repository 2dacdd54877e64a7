"""The kernels for NVIDIA GPUs, from sm_80 on. Each file holds kernels and their launchers.

Capitals name a kernel's compile-time constants. They come from the model and from a few tile
sizes, and whatever changes from step to step is kept unspecialised, so that warm-up meets every
variant. An offset that can pass 2**31 is computed in 64 bits.
"""
