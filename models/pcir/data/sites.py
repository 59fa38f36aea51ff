"""Moved to `pcir.data`."""

from pcir.data.dataset import DEFAULT_SITE, site_name

__all__ = ["DEFAULT_SITE", "site_name"]
