"""The suffixes of files that hold slides, whether or not pcir can read them."""

from pcir.imaging.decode import SLIDE_SUFFIXES

TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff"})

_BIO_FORMATS = "QuPath, or bioformats2raw and raw2ometiff"
_EXPORT = "the scanner's own software"
# Each format that no reader here knows, and what converts it.
UNREAD_FORMATS = {
    ".vsi": ("Olympus VSI", _BIO_FORMATS),
    ".nd2": ("Nikon ND2", _BIO_FORMATS),
    ".lif": ("Leica LIF", _BIO_FORMATS),
    ".oir": ("Olympus OIR", _BIO_FORMATS),
    ".zvi": ("Zeiss ZVI", _BIO_FORMATS),
    ".zarr": ("OME-Zarr", _BIO_FORMATS),
    ".isyntax": ("Philips iSyntax", "isyntax2raw and raw2ometiff"),
    ".i2syntax": ("Philips iSyntax", _EXPORT),
    ".kfb": ("KFBio", _EXPORT),
    ".sdpc": ("Sqray", _EXPORT),
    ".mds": ("Motic", _EXPORT),
    ".mdsx": ("Motic", _EXPORT),
    ".tmap": ("UNIC", _EXPORT),
    ".ibl": ("Intemedic", _EXPORT),
    ".zyp": ("WinMedic", _EXPORT),
    ".vmic": ("PreciPoint", _EXPORT),
    ".rts": ("Objective Imaging", _EXPORT),
}
# A file with one of these is a slide, whatever its size. TIFF files and pictures may be patches.
SCANNER_SUFFIXES = frozenset({*SLIDE_SUFFIXES, ".avs", *UNREAD_FORMATS})
