"""Site names. A site is a hospital or scanner: what the paper calls an environment."""

import unicodedata

DEFAULT_SITE = "default"


def site_name(given: str | None) -> str:
    """The one spelling of a site, so that "Utrecht " and "utrecht" are the same place."""
    # A command line in another encoding arrives with surrogates, which cannot be stored.
    text = (given or "").encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", text.strip().casefold()) or DEFAULT_SITE
