"""`torch.cuda`'s interface for CUDA graphs. `gpu/capture.py` does the work."""

import itertools
import weakref
from typing import Any, NoReturn

from ..gpu import allocator, calls, capture, driver, errors, streams

# They are far apart, as the ids of streams are added to them.
_pools = itertools.count(1 << 32, 1 << 32)


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pools)


def is_capturing() -> bool:
    return capture.current() is not None


class CUDAGraph:
    def __init__(self, keep_graph: bool = False, **options: object) -> None:
        self._capture: capture.Capture | None = None
        self._pool = graph_pool_handle()

    def __getattr__(self, name: str) -> NoReturn:
        raise errors.missing(f"CUDAGraph.{name}")

    def capture_begin(self, pool: Any = None, *args: Any, **kwargs: Any) -> None:
        if self._capture:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, "
                "create a new instance."
            )
        if streams.current() == streams.default():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = pool or self._pool
        calls.land_awaited()
        self._stream = streams.current()
        self._capture = capture.Capture(self._pool[1])
        allocator.graph_pools[self._pool[1]] += 1
        weakref.finalize(self._capture, allocator.graph_pools.subtract, [self._pool[1]])

    def capture_end(self) -> None:
        if not self._capture or self._capture is not capture.current():
            raise RuntimeError("capture_end() must follow capture_begin() in the same thread.")
        self._capture.end()

    def replay(self) -> None:
        if not self._capture or self._capture is capture.current():
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if capture.current():
            raise errors.unsupported("replaying a CUDA graph while another is captured")
        calls.land_awaited()
        with streams.in_place_of(self._stream):
            self._capture.replay()

    def reset(self) -> None:
        self._capture = None

    def pool(self) -> tuple[int, int]:
        return self._pool

    def instantiate(self) -> None:
        pass

    def register_generator_state(self, generator: object) -> None:
        """Every generator draws new numbers in each replay."""


class Capturing:
    """This is `torch.cuda.graph`."""

    default_capture_stream: streams.Stream | None = None

    def __init__(
        self, cuda_graph: CUDAGraph, pool: Any = None, stream: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        self.cuda_graph = cuda_graph
        self.pool = pool
        self.capture_stream = stream or streams.Stream()

    def __enter__(self) -> None:
        driver.synchronize()
        driver.empty_cache()
        self.capture_stream.__enter__()
        self.cuda_graph.capture_begin(self.pool)

    def __exit__(self, *error: object) -> None:
        self.cuda_graph.capture_end()
        self.capture_stream.__exit__(*error)
