"""A CUDA GPU as a device: its streams, memory and kernels. These modules import CuPy."""
