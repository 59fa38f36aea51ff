"""A client for `pcir serve`. It needs no model and no runtime."""

from pcir.client.connection import ServerError
from pcir.client.routes import Client, Job, TableFile
from pcir.client.scoring import ServedResults

__all__ = ["Client", "Job", "ServedResults", "ServerError", "TableFile"]
