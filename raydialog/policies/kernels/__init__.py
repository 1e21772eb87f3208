"""Loops that numba compiles for the CPU, where torch would pad, copy or make several passes.

They release the GIL and run on the calling thread. Each has a plain torch twin, which a GPU uses
and which the tests hold it to. numba's cache notices an edit only in the edited file: after
changing one that others import, delete this folder's __pycache__.
"""

from torch import Tensor

_enabled = True


def enable(enabled: bool) -> None:
    """Turn the kernels on or off for this process, as `train.kernels` says."""
    global _enabled
    _enabled = enabled


def serve(tensor: Tensor) -> bool:
    """Whether work on this tensor goes to a kernel. Every choice between the twins asks this."""
    return _enabled and tensor.is_cpu
