"""CuPy and cuDF on a simulated GPU, for machines that have none.

They have only what gpuloader and its tests call. `test_real_packages.py` holds their names and
signatures to those of the real packages.
"""
