"""The HTTP interface. Importing one of these modules adds its routes to the app."""

# ruff: noqa: F401

from pcir_serving.api import drift, feedback, jobs, metrics, model, pages, scoring, v2, worklist
