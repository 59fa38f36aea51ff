"""The job routes are in `pcir_serving.api.jobs`."""

from pcir_serving.api.jobs import router

__all__ = ["router"]
