"""What a table of results was made from."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from pcir.batch.result import BatchSummary
from pcir.bundle import CALIBRATION
from pcir.data import Dataset
from pcir.provenance import library_versions
from pcir.runtimes.tensorrt import ENGINE
from pcir.scorer import Scorer
from pcir.storage import file_digest

FORMAT_VERSION = 3


def recipe(scorer: Scorer, runtime: str, *, heatmaps: bool) -> dict[str, object]:
    """Return all that a row's result depends on, but for the row."""
    files = scorer.bundle.metadata.files
    return {
        "model": scorer.bundle.model,
        "calibration": files[CALIBRATION],
        "false_alarm_rate": scorer.false_alarm_rate,
        "runtime": runtime,
        # Two builds from one graph choose different kernels, and so round differently.
        **({"engine": files.get(ENGINE)} if runtime == "tensorrt" else {}),
        "heatmaps": heatmaps,
        "versions": library_versions(),
    }


def record(
    table: Path,
    scorer: Scorer,
    recipe: Mapping[str, object],
    dataset: Dataset,
    chunks: Sequence[str],
    summary: BatchSummary,
) -> str:
    """Return the JSON that goes beside a table. `chunks` has the name of each of its chunks."""
    contents = {
        "format_version": FORMAT_VERSION,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "output_sha256": file_digest(table),
        "bundle": str(scorer.bundle.path.absolute()),
        "name": scorer.bundle.metadata.name,
        "revision": scorer.bundle.revision,
        **recipe,
        "data": dataset.description,
        "root": dataset.root and str(dataset.root),  # By it, the table finds its patches again.
        "skipped": dict(dataset.skipped),
        "data_fingerprint": hashlib.sha256(" ".join(chunks).encode()).hexdigest(),
        **asdict(summary),
    }
    return json.dumps(contents, indent=2) + "\n"
