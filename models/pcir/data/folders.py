from pcir.data.listing import MAX_DEPTH  # noqa: F401
