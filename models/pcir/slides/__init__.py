"""Whole slides: scored tile by tile, or cut into patches to train on."""

from pcir.errors import require

require("openslide", extra="slides", purpose="Reading whole slides")
