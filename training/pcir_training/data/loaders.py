"""Patches on their way from disk to the network. Nothing here holds more than a batch of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Sampler

from pcir.data import Row
from pcir.errors import ImageError, InputError
from pcir.imaging.decode import read_image, resize
from pcir.progress import track


def as_images(pixels: Tensor) -> Tensor:
    """Convert N×H×W×3 bytes to what detectors take. The exported graph starts with this too."""
    return pixels.float().permute(0, 3, 1, 2) / 255


def read_pixels(row: Row, side: int) -> Tensor:
    """Read a row that the plan found readable, as side×side×3 bytes."""
    try:
        return torch.tensor(resize(read_image(row.image), side))
    except ImageError as error:
        raise InputError(f"{row.path} was readable when the run began, but now: {error}") from error


@dataclass(frozen=True)
class ImageBatches:
    """Rows as batches of images, in order, as often as they are asked for."""

    rows: Sequence[Row]
    side: int
    device: torch.device
    description: str
    batch_size: int = 32

    def __iter__(self) -> Iterator[Tensor]:
        for start in track(range(0, len(self.rows), self.batch_size), self.description):
            rows = self.rows[start : start + self.batch_size]
            pixels = torch.stack([read_pixels(row, self.side) for row in rows])
            yield as_images(pixels.to(self.device))


class Patches(Dataset[tuple[Tensor, int]]):
    """Each row's pixels and the number of its site."""

    def __init__(self, rows: Sequence[Row], side: int) -> None:
        self.rows = rows
        self.side = side
        self.sites = np.unique([row.site for row in rows], return_inverse=True)[1]

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return read_pixels(self.rows[index], self.side), int(self.sites[index])


class SiteBalancedBatches(Sampler[list[int]]):
    """Each batch is two sites drawn uniformly, half from each. The baselines use it too.

    An epoch has as many patches as the data, and depends only on the seed and its number.
    """

    def __init__(self, sites: Sequence[int], batch_size: int, seed: int) -> None:
        self.members = [np.flatnonzero(np.equal(sites, site)) for site in np.unique(sites)]
        self.batch_size = batch_size
        self.batches = math.ceil(len(sites) / batch_size)
        self.seed = seed
        self.epoch = 0

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        rng = np.random.default_rng([self.seed, self.epoch])

        def endless(members: np.ndarray) -> Iterator[int]:
            while True:
                yield from rng.permutation(members).tolist()

        streams = [endless(members) for members in self.members]
        half = self.batch_size // 2
        for _ in range(self.batches):
            first, second = rng.choice(len(streams), 2, replace=len(streams) == 1)
            sites = [first] * half + [second] * (self.batch_size - half)
            yield [next(streams[site]) for site in sites]


@dataclass(frozen=True)
class ResumableBatches:
    """One process's share of each batch of a run, from step `start` on."""

    batches: SiteBalancedBatches
    epochs: int
    start: int = 0
    rank: int = 0
    processes: int = 1

    def __len__(self) -> int:
        return self.epochs * len(self.batches) - self.start

    def __iter__(self) -> Iterator[list[int]]:
        first, done = divmod(self.start, len(self.batches))
        for epoch in range(first, self.epochs):
            self.batches.epoch = epoch
            for batch in islice(self.batches, done if epoch == first else 0, None):
                yield batch[self.rank :: self.processes]  # Striding gives each both sites.
