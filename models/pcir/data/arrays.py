from pcir.data.sources.arrays import ArrayImage  # noqa: F401
