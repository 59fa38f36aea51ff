"""The race that `ast.parse` has before Python 3.11.8, made to happen on demand."""

import ast
import gc
import inspect
from contextlib import contextmanager


@contextmanager
def raced():
    """Start a second parse inside the next one, as another thread may during a collection."""
    first, thresholds = [], gc.get_threshold()

    def interrupt(*_):
        frame = inspect.currentframe().f_back
        if frame and frame.f_code is ast.parse.__code__:
            first.append(frame)
            if frame is first[0]:
                ast.parse("0")
        if first and frame is not first[0]:
            gc.set_threshold(*thresholds)

    gc.callbacks.append(interrupt)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(interrupt)
