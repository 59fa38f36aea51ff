"""The batch engine: any DATA to a table of results, in a run that can be stopped and resumed."""

from pcir.batch.engine import Cancelled, score_dataset
from pcir.batch.summary import BatchSummary

__all__ = ["BatchSummary", "Cancelled", "score_dataset"]
