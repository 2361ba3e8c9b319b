"""This module stands in for RMM's choice of a memory resource, under the real package's names.

Whichever resource is chosen, the stand-in for cuDF allocates from a pool of its own.
"""

from collections import defaultdict

from tests.stand_ins.machine import current


class mr:
    class CudaMemoryResource:
        pass

    class CudaAsyncMemoryResource:
        def __init__(self, initial_pool_size=None, release_threshold=None):
            self._gpu = current.gpu

    @staticmethod
    def get_current_device_resource():
        return _resources[current.gpu]

    @staticmethod
    def set_current_device_resource(mr):
        assert getattr(mr, "_gpu", current.gpu) == current.gpu, "it was made for another GPU"
        _resources[current.gpu] = mr


_resources = defaultdict(mr.CudaMemoryResource)  # by GPU
