"""What a swap is compared with, straight from libcuda: a pinned copy, and the driver's own checkpoint."""

import ctypes
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p

from protocol import Reply, Tenant, serve


class Driver(Tenant):
    def __init__(self) -> None:
        super().__init__()
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)

    def _call(self, name: str, *arguments: object) -> None:
        status = self._cuda[name](*arguments)
        assert status == 0, f"{name} gave {status}"

    def pin(self, size: str) -> Reply:
        """Makes a buffer of this size on the host and on the card."""
        context, self._host, self._card, self._size = c_void_p(), c_void_p(), c_uint64(), int(size)
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        self._call("cuMemAllocHost_v2", byref(self._host), c_size_t(self._size))
        self._call("cuMemAlloc_v2", byref(self._card), c_size_t(self._size))
        return self.copy(size)

    def copy(self, size: str) -> Reply:
        """Copies so many bytes to the card, through the buffers as often as that takes."""
        began = time.monotonic_ns()
        for left in range(int(size), 0, -self._size):
            self._call("cuMemcpyHtoDAsync_v2", self._card, self._host, c_size_t(min(left, self._size)), None)
        self._call("cuCtxSynchronize")
        return {"ns": time.monotonic_ns() - began}

    def _process(self, pid: str, *verbs: str) -> Reply:
        for verb in verbs:
            # Each takes a structure of options, in which zeros ask for the defaults.
            self._call(f"cuCheckpointProcess{verb}", int(pid), (c_uint64 * 32)())
        return {}

    def checkpoint(self, pid: str) -> Reply:
        return self._process(pid, "Lock", "Checkpoint")

    def restore(self, pid: str) -> Reply:
        return self._process(pid, "Restore", "Unlock")


if __name__ == "__main__":
    serve(Driver())
