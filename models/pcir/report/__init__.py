"""An evaluation as one self-contained HTML page."""

from pcir.report.page import render_report

__all__ = ["render_report"]
