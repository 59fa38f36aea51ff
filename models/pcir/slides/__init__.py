"""Whole slides: scored into a worklist, cut into tiles, or read as patches to train on.

The libraries of the `slides` extra are imported when the first slide is opened.
"""

# Everything that is imported here is for other packages.
# ruff: noqa: F401
# mypy: implicit-reexport

from pcir.slides.extract import tile
from pcir.slides.patches import open_patches, whole_slide_scores
from pcir.slides.readers import Box, open_slide
from pcir.slides.results.worklist import Worklist, WorklistEntry
from pcir.slides.run import score_slides
from pcir.slides.sources.detection import is_slides
