"""Moved."""

from pcir_cli.commands.slide import tile

__all__ = ["tile"]
