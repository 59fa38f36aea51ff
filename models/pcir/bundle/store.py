"""The model store, which is BentoML's. A bundle is a model there, whose version is its revision."""

import os
import re
from pathlib import Path

from pcir.errors import BundleError

# NAME:VERSION, a revision, or the alias under which a Bento carries its model.
_TAG = re.compile(r"[a-z0-9][a-z0-9._-]*:[a-z0-9._-]+|[0-9a-f]{12}|bundle")


def is_tag(bundle: str | os.PathLike[str]) -> bool:
    """Tell a tag or a revision from a path. A folder that has such a name is a path."""
    return bool(_TAG.fullmatch(os.fspath(bundle))) and not os.path.lexists(bundle)


def locate(bundle: str | os.PathLike[str]) -> Path:
    """Return the folder that a path, a tag such as `pcir:latest` or a revision names now."""
    if not is_tag(bundle):
        return Path(bundle)
    os.environ["BENTOML_DO_NOT_TRACK"] = "True"  # BentoML would report usage. "1" does nothing.
    import bentoml  # Only here, since it is slow, and makes its home folder.
    from bentoml.exceptions import BentoMLException

    name = os.fspath(bundle)
    try:
        models = [] if ":" in name else bentoml.models.list()
        revision = next((model for model in models if model.tag.version == name), None)
        return Path((revision or bentoml.models.get(name)).path)
    except (BentoMLException, ValueError, OSError):
        raise BundleError(
            f"{name} is not a bundle: there is no such folder, and no such model in BentoML's "
            "store. `pcir train` makes one, and `bentoml models list` shows the store."
        ) from None
