"""A rank's view of the file in memory through which tensors pass to and from its host."""

import mmap
import os

# Every dtype may begin at a multiple of this.
ALIGNMENT = 16


class SharedMemory:
    """Only one rank runs at a time, so all share one file. It is a rank's until it hands over."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._mapped = memoryview(bytearray())
        # What lies before this offset is still to be read by the host.
        self.free = 0

    def view(self, size: int) -> memoryview:
        """So many bytes from `free` on."""
        end = self.free + size
        if end > len(self._mapped):
            # Pages take no memory until they are written, so room to grow costs nothing.
            if os.fstat(self._descriptor).st_size < end:
                os.ftruncate(self._descriptor, 2 * end)
            self._mapped = memoryview(mmap.mmap(self._descriptor, 0))
        return self._mapped[self.free : end]

    def keep(self, size: int) -> None:
        """Leaves so many bytes from `free` on for the host."""
        self.free += size + -size % ALIGNMENT
