from pcir.bundle.metadata import Check

__all__ = ["Check"]
