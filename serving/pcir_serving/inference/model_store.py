"""Bundles in BentoML's model store, where each is a model whose version is its revision."""

import os
from pathlib import Path

from pcir.bundle import CARD, INDEX, Bundle, open_bundle
from pcir.errors import BundleError, InputError


def save_bundle(bundle: str | os.PathLike[str], name: str) -> str:
    """Copy a bundle into the store, unless it is there already, and return its tag."""
    import bentoml
    from bentoml.exceptions import NotFound

    opened = open_bundle(bundle)
    try:
        tag = bentoml.Tag(name, opened.revision)
    except ValueError:
        raise InputError(
            f'"{name}" cannot name a model. Use up to 63 lower-case letters, digits, "_", "-" '
            'and ".".'
        ) from None
    try:
        stored = open_bundle(bentoml.models.get(tag).path)
    except NotFound:
        labels = {"detector": opened.metadata.detector, "precision": opened.metadata.precision}
        with bentoml.models.create(tag, labels=labels, metadata={"model": opened.model}) as model:
            copy_bundle(opened, Path(model.path))
        return str(tag)
    # A TensorRT engine, for one, is added to a bundle without changing its revision.
    files = opened.metadata.files.items() - stored.metadata.files.items()
    if missing := sorted({name for name, _ in files} - {CARD}):
        raise InputError(
            f"{tag} is in the store already, without this bundle's {', '.join(missing)}. Choose "
            f"another --name, or run: bentoml models delete {tag}"
        )
    return str(tag)


def is_tag(bundle: str) -> bool:
    """Tell a setting that names a stored model from one that names a folder, which is absolute."""
    return not Path(bundle).is_absolute()


def find_bundle(bundle: str) -> Path:
    """Give the folder that a setting names now: a tag such as `pcir:latest` may move."""
    if not is_tag(bundle):
        return Path(bundle)
    import bentoml  # Only here, since it is slow, and makes its home folder.
    from bentoml.exceptions import BentoMLException

    try:
        return Path(bentoml.models.get(bundle).path)
    except (BentoMLException, ValueError):
        raise BundleError(
            f"{bundle} is not a bundle: there is no such folder, and no such model in BentoML's "
            "store. `pcir train` makes one, and `bentoml models list` shows the store."
        ) from None


def copy_bundle(bundle: Bundle, folder: Path) -> None:
    """Write a bundle's files into a folder. One that changed since it was opened is refused."""
    for name in bundle.metadata.files:
        (folder / name).write_bytes(bundle.read(name))
    (folder / INDEX).write_bytes(bundle.metadata.model_dump_json().encode())
