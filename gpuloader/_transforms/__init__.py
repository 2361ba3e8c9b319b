"""The classes of `gpuloader.transforms`."""
