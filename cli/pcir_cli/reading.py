"""Moved."""

from pcir_cli.arguments import reads_data

__all__ = ["reads_data"]
