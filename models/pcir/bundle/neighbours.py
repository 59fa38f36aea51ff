"""Normal training patches kept in a bundle, to show beside a flagged patch what normal is like."""

import io
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from PIL import Image

from pcir.bundle import NEIGHBOURS, Bundle
from pcir.data import Row
from pcir.errors import InputError
from pcir.imaging.patches import Patch, read_patch
from pcir.parallel import batched


@dataclass(frozen=True)
class Neighbour:
    """A normal training patch, and the Euclidean distance from another's embedding to its own."""

    site: str
    distance: float
    jpeg: bytes = field(repr=False)


def pack_neighbours(
    rows: Iterable[Row], side: int, embed: Callable[[NDArray[np.uint8]], NDArray[np.float32]]
) -> bytes:
    """Return the contents of a `NEIGHBOURS` file. It has the rows' sites, but not their names."""
    read = ((row.site, read_patch(row.image, side)) for row in rows)
    sites, pictures, embeddings = [], [], []
    for batch in batched(((s, patch.pixels) for s, patch in read if isinstance(patch, Patch)), 16):
        embeddings.append(embed(np.stack([pixels for _, pixels in batch])))
        for site, pixels in batch:
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
            sites.append(site)
            pictures.append(file.getvalue())
    return safetensors.numpy.save(
        {
            "embeddings": np.concatenate(embeddings),
            "sites": np.frombuffer(json.dumps(sites).encode(), np.uint8),
            "jpegs": np.frombuffer(b"".join(pictures), np.uint8),
            "ends": np.cumsum([len(picture) for picture in pictures]),
        }
    )


class Neighbours:
    """A bundle's kept patches, to be searched by embedding."""

    def __init__(self, bundle: Bundle) -> None:
        if not bundle.metadata.has_embedding:
            raise InputError(f"{bundle.path} has no embedding by which to find nearest normals.")
        if NEIGHBOURS not in bundle.metadata.files:
            raise InputError(
                f"{bundle.path} keeps no training patches. Train it with --keep-patches N."
            )
        tensors = safetensors.numpy.load(bundle.read(NEIGHBOURS))
        self._embeddings = tensors["embeddings"]
        self._sites = json.loads(tensors["sites"].tobytes())
        self._jpegs = np.split(tensors["jpegs"], tensors["ends"][:-1])

    def nearest(self, embedding: NDArray[np.floating], count: int = 3) -> list[Neighbour]:
        """Return the patches nearest to one row of `Scorer.embed`, or none if that row is NaN."""
        distances = np.linalg.norm(self._embeddings - embedding, axis=1)
        return [
            Neighbour(self._sites[index], float(distances[index]), self._jpegs[index].tobytes())
            for index in distances.argsort(kind="stable")[:count]
            if np.isfinite(distances[index])
        ]
