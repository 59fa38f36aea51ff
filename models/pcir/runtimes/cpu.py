"""ONNX Runtime on the CPU."""

import numpy as np
from numpy.typing import NDArray

from pcir.parallel import available_cores
from pcir.runtimes.base import Outputs
from pcir.runtimes.sessions import open_session


class CpuRuntime:
    name = "cpu"
    max_batch = 16

    def __init__(self, graph: bytes, threads: int | None = None) -> None:
        self._session = open_session(graph, threads or available_cores(), "CPUExecutionProvider")
        self.side: int = self._session.get_inputs()[0].shape[1]

    def run(self, pixels: NDArray[np.uint8]) -> Outputs:
        return Outputs(*self._session.run(None, {"pixels": pixels}))
