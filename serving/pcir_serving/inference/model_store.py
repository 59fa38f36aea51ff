"""Puts bundles into BentoML's model store. `pcir.bundle.store` finds them there."""

import os
from pathlib import Path

import bentoml
from bentoml.exceptions import NotFound

from pcir.bundle import CARD, open_bundle
from pcir.errors import InputError
from pcir.storage import write_file
from pcir_serving.inference.revisions import copy_files


def save_bundle(bundle: str | os.PathLike[str], name: str) -> str:
    """Copy a bundle into the store unless it is there, make it the latest, and return its tag."""
    opened = open_bundle(bundle)
    try:
        tag = bentoml.Tag(name, opened.revision)
    except ValueError:
        raise InputError(
            f'"{name}" cannot name a model. Use up to 63 of a-z, 0-9, "_", "-" and ".".'
        ) from None
    try:
        stored = open_bundle(bentoml.models.get(tag).path)
    except NotFound:
        labels = {"precision": opened.metadata.precision}
        metadata = {"model": opened.model, "detector": opened.metadata.detector}
        with bentoml.models.create(tag, labels=labels, metadata=metadata) as model:
            copy_files(opened, Path(model.path))
        return str(tag)
    # A TensorRT engine, for one, is added to a bundle without changing its revision.
    files = opened.metadata.files.items() - stored.metadata.files.items()
    if missing := sorted({name for name, _ in files} - {CARD}):
        raise InputError(
            f"{tag} is in the store already, without this bundle's {', '.join(missing)}. Choose "
            f"another --name, or run: bentoml models delete {tag}"
        )
    write_file(stored.path.parents[1] / tag.latest_path(), opened.revision.encode())
    return str(tag)
