"""CuPy streams, memory and kernels. Importing its modules needs CuPy."""
