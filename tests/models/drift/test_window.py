import hashlib

import numpy as np
import pytest
import safetensors.numpy

from pcir.drift import RunningSum, Window
from pcir.drift.window import RETURN_SECONDS, SlideId
from pcir.errors import PcirError

ONE = np.ones(1)


def counts(window):
    return [(slide.sums.count, slide.sums.background) for slide in window.slides]


def test_the_window_is_the_last_eight_slides_and_an_id_that_returns_counts_again():
    window = Window()
    for slide in [*range(10), 0, 5, 9]:
        window.extend(SlideId.of(f"case-{slide}"), [np.array([float(slide)])])
        window = Window.from_bytes(window.to_bytes())
    assert [slide.sums.mean[0] for slide in window.slides] == [3, 4, 5, 6, 7, 8, 9, 0]
    assert [slide.sums.count for slide in window.slides] == [1, 1, 2, 1, 1, 1, 2, 1]
    assert b"case" not in window.to_bytes()


def test_an_id_that_returns_after_a_pause_is_another_slide():
    window = Window()
    for time in (1, 2, 3 + RETURN_SECONDS):
        window.extend(SlideId.of("rack-1"), [ONE], time=time)
    assert counts(window) == [(2, 0), (1, 0)]


def test_the_patient_is_part_of_a_slides_identity():
    window = Window()
    for patient in ("p", "q", "p"):
        window.extend(SlideId.of("A1", patient), [ONE])
    assert counts(window) == [(2, 0), (1, 0)]


def test_patches_without_an_id_make_runs_of_32_and_a_run_of_glass_is_one():
    window = Window()
    for observation in [ONE] * 64 + [None] * 100 + [ONE] * 6:
        window.extend(SlideId.of(None), [observation])
    assert counts(Window.from_bytes(window.to_bytes())) == [(32, 0), (32, 0), (0, 100), (6, 0)]


def test_format_1_opens_with_its_hashes_keyed():
    digest = int.from_bytes(hashlib.blake2b(b"S-17", digest_size=8).digest()) | 1
    stored = {
        "format_version": np.array([1]),
        "size": np.array([8]),
        "keys": np.array([digest, 0], np.uint64),
        "counts": np.array([3, 2]),
        "totals": np.array([[3.0], [2.0]]),
        "departed": np.array([], np.uint64),
    }
    window = Window.from_bytes(safetensors.numpy.save(stored), b"secret")
    window.extend(SlideId.of("S-17", key=b"secret"), [ONE], time=1e9)
    window.extend(SlideId.of(None), [ONE])
    assert counts(window) == [(4, 0), (3, 0)]
    assert SlideId.of("S-17", key=b"secret") != SlideId.of("S-17", key=b"another")
    with pytest.raises(PcirError, match="Upgrade pcir"):
        Window.from_bytes(safetensors.numpy.save(stored | {"format_version": np.array([3])}))


def test_a_sum_survives_json():
    restored = RunningSum.from_json(RunningSum.of([ONE, None, ONE]).to_json())
    assert (restored.count, restored.background, restored.total.tolist()) == (2, 1, [2])
