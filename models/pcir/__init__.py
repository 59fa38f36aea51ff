"""Anomaly detection for histology that holds up at a hospital it has never seen.

The names in `__all__` are the public interface. The submodules are internal.
"""

import os
from importlib.metadata import version

from pcir.bundle import open_bundle
from pcir.errors import BundleError, InputError, PcirError
from pcir.results import Result
from pcir.runtimes import open_runtime
from pcir.scorer import Scorer

__all__ = ["BundleError", "InputError", "PcirError", "Result", "Scorer", "load"]
__version__ = version("pcir")


def load(
    bundle: str | os.PathLike[str],
    *,
    runtime: str = "auto",
    false_alarm_rate: float | None = None,
    threads: int | None = None,
) -> Scorer:
    """Open a bundle for scoring.

    Args:
        bundle: The folder that `pcir train` wrote.
        runtime: What runs the graph.
        false_alarm_rate: Overrides the bundle's.
        threads: For inference on the CPU. The default is every core that the process may use.
    """
    opened = open_bundle(bundle)
    return Scorer(opened, open_runtime(opened, runtime, threads), false_alarm_rate)
