"""What a table of results was made from."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from pcir.batch.summary import Summary
from pcir.bundle import CALIBRATION
from pcir.runtimes.tensorrt import ENGINE
from pcir.scorer import Scorer

FORMAT_VERSION = 1
_LIBRARIES = ("pcir", "numpy", "pillow", "onnxruntime", "onnxruntime-gpu", "torch-tensorrt")


def recipe(scorer: Scorer, runtime: str, *, heatmaps: bool) -> dict[str, object]:
    """All that a row's result depends on, but for the row."""
    files = scorer.bundle.metadata.files
    return {
        "model": scorer.bundle.model,
        "calibration": files[CALIBRATION],
        "false_alarm_rate": scorer.false_alarm_rate,
        "runtime": runtime,
        # Two builds from one graph choose different kernels, and so round differently.
        **({"engine": files.get(ENGINE)} if runtime == "tensorrt" else {}),
        "heatmaps": heatmaps,
        "versions": versions(),
    }


def versions() -> dict[str, str]:
    found = {}
    for library in _LIBRARIES:
        try:
            found[library] = version(library)
        except PackageNotFoundError:
            continue
    return found


def record(
    table: Path, made_by: Mapping[str, object], data: str, chunks: Sequence[str], summary: Summary
) -> str:
    with table.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    contents = {
        "format_version": FORMAT_VERSION,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "output_sha256": digest,
        **made_by,
        "data": data,
        "data_fingerprint": hashlib.sha256(" ".join(chunks).encode()).hexdigest(),
        **asdict(summary),
    }
    return json.dumps(contents, indent=2) + "\n"
