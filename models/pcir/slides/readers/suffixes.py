"""The suffixes of files that hold slides, whether or not pcir can read them."""

from pcir.imaging.decode import SLIDE_SUFFIXES

TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff"})
_UNREAD = {
    "QuPath, or bioformats2raw and raw2ometiff": "vsi nd2 lif oir zvi zarr",
    "isyntax2raw and raw2ometiff": "isyntax",
    "the scanner's own software": "i2syntax kfb sdpc mds mdsx tmap ibl zyp vmic rts",
}
# What converts each format that no reader here knows.
CONVERTERS = {f".{name}": tool for tool, names in _UNREAD.items() for name in names.split()}
# A file with one of these is a slide, whatever its size. TIFF files and pictures may be patches.
SCANNER_SUFFIXES = frozenset({*SLIDE_SUFFIXES, ".avs", *CONVERTERS})
