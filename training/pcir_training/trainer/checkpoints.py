"""The folder beside a bundle, OUT.run, which holds a run's checkpoints and its TensorBoard logs."""

import inspect
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from pcir.errors import InputError
from pcir.provenance import check_format_version
from pcir.storage import atomic_file, file_digest, inputs_key
from pcir_training.detectors import registered
from pcir_training.options import Options

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_SUFFIX = ".pcir-checkpoint"
# These change nothing in the model, or only through the data or weights, which have digests.
_NOT_IN_THE_KEY = {
    *("auroc_checks", "checkpoint_minutes", "device", "force", "preset", "workers"),
    *("intended_use", "keep_patches", "name", "tissue"),
    *("all_normal", "columns", "encoding", "icc", "normal", "tile_size", "weights"),
}
# Stored checkpoints' keys leave out these values, and name the version that defined the key.
_UNSTATED = {"min_steps": 0, "norm_rate_factor": 1, "schedule": "constant"}
_KEY_VERSION = "0.1.0"


@dataclass(frozen=True)
class RunFolder:
    """A run's files, named after all that decides its model so that no other run finds them."""

    folder: Path
    key: str
    part: str = "model"  # Which of the run's fits this is. A sweep of weights has several.

    @classmethod
    def beside(cls, out: Path, options: Options, data_digest: str) -> Self:
        """Return the folder for a run that will write the bundle `out`."""
        facts = options.model_dump(mode="json", exclude=_NOT_IN_THE_KEY)
        facts = dict(fact for fact in facts.items() if fact not in _UNSTATED.items())
        facts |= {"data": data_digest, "pcir": _KEY_VERSION}
        if weights := options.weights_digest():
            facts["weights"] = weights
        if ":" in options.detector:  # The user may have edited their class since the checkpoint.
            facts["code"] = file_digest(Path(inspect.getfile(registered(options.detector).load())))
        return cls(Path(f"{out.resolve()}.run"), inputs_key(facts))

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
        if any(not file.name.startswith(self.key) for file in self.folder.glob(f"*{_SUFFIX}")):
            log.warning(
                "%s holds a checkpoint of a run with other options or data. It is kept, unused.",
                self.folder,
            )

    def remove_checkpoints(self) -> None:
        """Delete this run's checkpoints, and keep its curves."""
        for file in self.folder.glob(f"{self.key}-*{_SUFFIX}"):
            file.unlink(missing_ok=True)
