from pcir.data.sources.public import CAMELYON17 as OFFICIAL_COUNTS  # noqa: F401
