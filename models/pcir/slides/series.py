"""Several slides in turn, where a bad one does not stop the others."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from pcir.errors import InputError
from pcir.slides.readers import Slide, open_slide

log = logging.getLogger(__name__)

T = TypeVar("T")


def each_slide(paths: Sequence[Path], mpp: float | None, work: Callable[[Slide], T]) -> Iterator[T]:
    """What `work` gives for each sound slide.

    Raises:
        InputError: After the last slide, naming those that failed.
    """
    paths = list(dict.fromkeys(paths))
    failed = []
    for path in paths:
        try:
            with open_slide(path, mpp) as slide:
                outcome = work(slide)
        except InputError as error:
            if len(paths) == 1:
                raise
            log.warning("%s", error)
            failed.append(str(path))
        else:
            yield outcome
    if failed:
        raise InputError(f"{len(failed)} of {len(paths)} slides were left out: {', '.join(failed)}")
