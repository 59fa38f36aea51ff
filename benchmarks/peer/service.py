"""The peer: anomalib's graph behind a plain BentoML service with adaptive batching.

It does less than pcir, and so is flattered: no limits, calibration, drift, metrics or access log.
"""

import json
import os
import sys
from pathlib import Path

import bentoml
import numpy as np
from PIL.Image import Image

from peer.graph import Graph, planes_of

SETUP = json.loads(os.environ["PEER_SETUP"])


@bentoml.service(
    workers=SETUP["workers"], metrics={"enabled": False}, logging={"access": {"enabled": False}}
)
class Peer:
    def __init__(self) -> None:
        self.graph = Graph(Path(os.environ["PEER_MODEL"]), SETUP["threads"], SETUP["spin"])
        self.graph.run(np.zeros((1, 3, 96, 96), np.float32))
        print(f"Worker {os.getpid()} is ready", file=sys.stderr, flush=True)

    # `max_latency_ms` is a deadline for dropping requests, so it stays at its generous default.
    @bentoml.api(route="/v1/score", batchable=True, max_batch_size=SETUP["batch"])
    def score(self, images: list[Image]) -> list[float]:
        pixels = np.stack([np.asarray(image.convert("RGB")) for image in images])
        return self.graph.run(planes_of(pixels)).tolist()
