"""Anomaly detection for histology that holds up at a hospital it has never seen.

The names in `__all__`, and `pcir.client`'s, are the public interface. Other modules are internal.
"""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from pcir.api import calibrate, compare, evaluate, explain, export, inspect, load, score
from pcir.batch.result import ScoredTable
from pcir.bundle.info import BundleInfo
from pcir.doctor import Finding, check_installation
from pcir.errors import BundleError, InputError, PcirError
from pcir.evaluation.compare import Comparison
from pcir.evaluation.evaluate import Evaluation
from pcir.evaluation.explain import Explanation
from pcir.importing import import_model
from pcir.results import Result, Results
from pcir.scorer import Scorer
from pcir.sites.new_site import CalibratedBundle
from pcir.slides import Worklist, score_slides, tile

if TYPE_CHECKING:
    from pcir.client import Client

__all__ = [
    "BundleError",
    "BundleInfo",
    "CalibratedBundle",
    "Client",
    "Comparison",
    "Evaluation",
    "Explanation",
    "Finding",
    "InputError",
    "PcirError",
    "Result",
    "Results",
    "ScoredTable",
    "Scorer",
    "Worklist",
    "calibrate",
    "check_installation",
    "compare",
    "evaluate",
    "explain",
    "export",
    "import_model",
    "inspect",
    "load",
    "score",
    "score_slides",
    "tile",
]
__version__ = version("pcir")


def __getattr__(name: str) -> Any:
    """Import the client when it is first used, since httpx is slow to import."""
    if name != "Client":
        raise AttributeError(f"module 'pcir' has no attribute {name!r}")
    from pcir.client import Client

    return Client
