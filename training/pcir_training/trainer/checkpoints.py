"""The folder beside a bundle, OUT.run, which holds a run's checkpoints and its TensorBoard logs."""

import hashlib
import json
import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from pcir.errors import InputError
from pcir.provenance import check_format_version
from pcir.storage import atomic_file
from pcir_training.options import Options

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_SUFFIX = ".pcir-checkpoint"
# The last release that changed what a checkpoint of the same options and data holds.
_COMPATIBLE_SINCE = "0.1.0"
# These change nothing in the model, or only through the data or weights, which have digests.
_NOT_IN_THE_KEY = {
    *("checkpoint_minutes", "device", "name", "preset", "workers"),
    *("auroc_checks", "icc", "keep_patches", "normal", "tile_size", "weights"),
}
# Options that came later are in the key only where they differ from what that release did.
_AS_RELEASED = {"min_steps": 0, "norm_rate_factor": 1, "schedule": "constant"}


@dataclass(frozen=True)
class RunFolder:
    """A run's files, named after all that decides its model so that no other run finds them.

    Attributes:
        part: Which of the run's fits this is. A sweep of weights has several.
    """

    folder: Path
    key: str
    part: str = "model"

    @classmethod
    def beside(cls, out: Path, options: Options, data_digest: str) -> Self:
        """Return the folder for a run that will write the bundle `out`."""
        facts = options.model_dump(mode="json", exclude=_NOT_IN_THE_KEY)
        facts = {
            name: fact for name, fact in facts.items() if (name, fact) not in _AS_RELEASED.items()
        }
        facts |= {"data": data_digest, "pcir": _COMPATIBLE_SINCE}
        if weights := options.weights_digest():
            facts["weights"] = weights
        key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
        return cls(Path(f"{out.resolve()}.run"), key)

    def named(self, part: str) -> Self:
        """Return the same folder, for another of the run's fits."""
        return replace(self, part=part)

    @property
    def checkpoint(self) -> Path:
        """The file that holds this fit's checkpoint."""
        return self.folder / f"{self.key}-{self.part}{_SUFFIX}"

    @property
    def tensorboard(self) -> Path:
        """The folder that holds this fit's curves."""
        return self.folder / "tensorboard" / self.key / self.part

    def save(self, state: dict[str, Any]) -> None:
        """Replace the checkpoint atomically."""
        with atomic_file(self.checkpoint) as temporary, temporary.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, "state": state}, file)

    def load(self) -> dict[str, Any] | None:
        """Return the checkpoint's state, or None if there is no checkpoint."""
        if not self.checkpoint.exists():
            return None
        try:
            # Tensors and plain values only: the file cannot name code to run.
            stored = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
            found = int(stored["format_version"])
            state = dict(stored["state"]) if found <= FORMAT_VERSION else None
        except Exception as error:  # torch, zip and pickle each raise their own kinds.
            raise InputError(
                f"{self.checkpoint} is damaged or is no checkpoint ({type(error).__name__}). "
                "Delete it to start afresh."
            ) from error
        check_format_version(self.checkpoint, found, FORMAT_VERSION)
        return state

    def warn_of_other_runs(self) -> None:
        """Say so if the folder has a checkpoint that this run cannot resume from."""
        if any(not file.name.startswith(self.key) for file in self._checkpoints()):
            log.warning(
                "%s holds a checkpoint of a run with other options or data. It is not used, and "
                "is deleted when this run succeeds.",
                self.folder,
            )

    def remove_checkpoints(self) -> None:
        """Delete every run's checkpoints, and keep the curves."""
        for file in self._checkpoints():
            file.unlink(missing_ok=True)

    def _checkpoints(self) -> list[Path]:
        return list(self.folder.glob(f"*{_SUFFIX}"))


class CheckpointTimer:
    """Decides when to save: by the clock, so that a short run writes nothing."""

    def __init__(self, minutes: float, *, resumed: bool) -> None:
        self.seconds = 60 * minutes
        self.has_saved = resumed
        self.since = time.monotonic()

    def is_due(self, *, last: bool) -> bool:
        """Return whether to save now. A run that has saved before also saves its last step."""
        due = time.monotonic() - self.since >= self.seconds or (last and self.has_saved)
        if due:
            self.has_saved, self.since = True, time.monotonic()
        return due
