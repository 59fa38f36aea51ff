"""A client for `pcir serve`. It needs no model and no runtime."""

from pcir.client.connection import ServerError
from pcir.client.records import Job, TableFile
from pcir.client.routes import Client
from pcir.client.scoring import ServedResults

__all__ = ["Client", "Job", "ServedResults", "ServerError", "TableFile"]
