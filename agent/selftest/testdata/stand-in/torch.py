"""As much of PyTorch's surface as workload.py uses, over the emulated driver."""

import contextlib
import ctypes
import math

__version__ = "stand-in"
float16, uint8 = 2, 1

driver = ctypes.CDLL("libcuda.so.1")
context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
driver.cuCtxSetCurrent(context)
driver.cuModuleLoadData(ctypes.byref(module), b"any")
driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"any")


def launch(ns):
    length = ctypes.c_uint64(ns)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(length))
    assert not driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)


class ones:
    def __init__(self, *shape, dtype=4, device):
        size = math.ceil(math.prod(shape) * dtype / (2 << 20)) * (2 << 20)
        if driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size)):
            raise RuntimeError("CUDA out of memory.")
        cuda.reserved += size
        self.value = 1

    def add_(self, amount):
        if cuda.capturing:
            cuda.capturing.replay = lambda: self.add_(amount)
        else:
            launch(0)
            self.value += amount

    def item(self):
        return self.value


def mm(*_, out=None):
    launch(200_000)


Tensor, empty, conv2d = ones, ones, mm


class cuda:
    reserved, capturing = 0, None
    synchronize = driver.cuCtxSynchronize

    class CUDAGraph:
        pass

    @staticmethod
    def is_available():
        return bool(context)

    @staticmethod
    def memory_reserved():
        return cuda.reserved

    @staticmethod
    @contextlib.contextmanager
    def graph(graph):
        cuda.capturing = graph
        yield
        cuda.capturing = None
