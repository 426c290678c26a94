"""Code links wherever the free pages of the process are.

A failure would end the process, so the case runs in one of its own, as this file's script.
"""

import ctypes
import mmap
import subprocess
import sys

import numpy as np
import paddle

import oarlock
from oarlock.api.explaining.report import report_of

FAR = 3 * 2**30  # An instruction's own offset reaches 2 GB.

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def reserve(size):
    return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)


def scatter_free_pages(pages):
    """Linux hands out the highest gap that fits. The next few are then small, and far apart."""
    regions = [reserve(FAR) for _ in range(8)]
    for size in (2**24, 2**20, 2**16, mmap.PAGESIZE):
        while reserve(size) > regions[-1]:
            pass
    for start in regions:
        libc.munmap(start + mmap.PAGESIZE, pages * mmap.PAGESIZE)


def test_code_links_when_free_pages_are_gigabytes_apart():
    run = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr


if __name__ == "__main__":
    x = paddle.rand([5, 3])
    for pages in (1, 2, 4):
        scatter_free_pages(pages)
        function = oarlock.to_static(lambda x: (x * 0.3).tanh(), full_graph=True)
        np.testing.assert_allclose(function(x), (x * 0.3).tanh(), atol=1e-6)
        (graph,) = report_of(function._engine).graphs
        assert not (graph.replayed_because or graph.host_calls)
