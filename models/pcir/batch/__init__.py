"""The batch engine: any DATA to a table of results, in a run that can be stopped and resumed."""

from pcir.batch.engine import AllRejected, Cancelled, score_dataset
from pcir.batch.result import BatchSummary

__all__ = ["AllRejected", "BatchSummary", "Cancelled", "score_dataset"]
