"""The folder beside a bundle, OUT.run, which holds a run's checkpoints and its TensorBoard logs."""

import hashlib
import json
import logging
from dataclasses import dataclass, replace
from importlib.metadata import version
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
_NO_EFFECT_ON_THE_MODEL = {"checkpoint_minutes", "device", "preset", "weights", "workers"}


@dataclass(frozen=True)
class RunFolder:
    """Files are named after all that decides the model, so a changed run never finds them.

    Attributes:
        part: Which of the run's fits this is. A sweep of weights has several.
    """

    folder: Path
    key: str
    part: str = "model"

    @classmethod
    def beside(cls, out: Path, options: Options, data_digest: str) -> Self:
        facts = options.model_dump(mode="json", exclude=_NO_EFFECT_ON_THE_MODEL)
        facts |= {"data": data_digest, "pcir": version("pcir")}
        if options.weights and options.weights.is_file():
            with options.weights.open("rb") as file:
                facts["weights"] = hashlib.file_digest(file, "sha256").hexdigest()
        key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
        return cls(Path(f"{out.resolve()}.run"), key)

    def named(self, part: str) -> Self:
        return replace(self, part=part)

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"{self.key}-{self.part}{_SUFFIX}"

    @property
    def tensorboard(self) -> Path:
        return self.folder / "tensorboard" / self.key / self.part

    def save(self, state: dict[str, Any]) -> None:
        with atomic_file(self.checkpoint) as temporary, temporary.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, "state": state}, file)

    def load(self) -> dict[str, Any] | None:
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
        if any(not file.name.startswith(self.key) for file in self._checkpoints()):
            log.warning(
                "%s holds a checkpoint of a run with other options or data. It is not used, and "
                "is deleted when this run succeeds.",
                self.folder,
            )

    def remove_checkpoints(self) -> None:
        for file in self._checkpoints():
            file.unlink(missing_ok=True)

    def _checkpoints(self) -> list[Path]:
        return list(self.folder.glob(f"*{_SUFFIX}"))
