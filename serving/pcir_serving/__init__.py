"""Serving a model. `serve` and `store` are public; the submodules are internal."""

import os
from typing import Any

__all__ = ["serve", "store"]

# Before any module here imports BentoML, which otherwise reports usage. "1" would do nothing.
os.environ["BENTOML_DO_NOT_TRACK"] = "True"


def serve(bundle: str | os.PathLike[str], **options: Any) -> None:
    """Serve a bundle or a model tag until SIGTERM or Ctrl+C, as a process's main work.

    `options` are those of `pcir serve`, with underscores: `max_side=1024`. Workers are spawned, so
    a script calls this under `if __name__ == "__main__":`.
    """
    from pcir_serving import server
    from pcir_serving.settings import Settings

    server.serve(Settings.of(bundle=os.fspath(bundle), **options))


def store(bundle: str | os.PathLike[str], name: str = "pcir") -> str:
    """Put a bundle into BentoML's model store as `NAME:latest`, and return its own tag."""
    from pcir_serving.inference.revisions import save_bundle

    return save_bundle(os.fspath(bundle), name)
