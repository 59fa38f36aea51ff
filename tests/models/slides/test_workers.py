import os
import signal
from dataclasses import replace

import numpy as np
import pytest

from pcir import PcirError
from pcir.slides import open_slide, score_slides
from pcir.slides.score import score_tiles
from pcir.slides.tiling.grid import Grid
from pcir.slides.tiling.tissue_mask import find_tissue
from pcir.slides.workers import map_slides
from tests.models.slides.outputs import SITE
from tests.models.slides.pyramids import tissue, write_pyramid


def scores_of(scorer, path):
    with open_slide(path) as slide:
        mask = find_tissue(Grid.over(slide, 48, 1))
        return path, os.getpid(), score_tiles(scorer, mask, np.ones_like(mask.stained), SITE).scores


def test_processes_give_the_same_scores(scorer, tmp_path):
    paths = [
        write_pyramid(tmp_path / f"{seed}.tif", (576, 384), {(0, 0): tissue(8, 12, seed=seed)})
        for seed in range(2)
    ]
    answers = list(map_slides(scorer, scores_of, paths, processes=2))
    assert sorted(path for path, _, _ in answers) == paths
    for path, process, scores in answers:
        assert process != os.getpid()
        assert scores == pytest.approx(scores_of(scorer, path)[2], rel=1e-5)


def test_a_long_run_on_many_cores_writes_the_same_worklist(
    scorer, make_slide, tmp_path, monkeypatch
):
    paths = [make_slide(f"{seed}.tif", seed=seed) for seed in range(2)] + [tmp_path / "gone.svs"]
    alone = score_slides(scorer, paths, tmp_path / "alone", site=SITE)
    monkeypatch.setattr("pcir.slides.workers.available_cores", lambda: 4)
    monkeypatch.setattr("pcir.slides.workers._ALONE_SECONDS", 0)
    monkeypatch.setattr("pcir.slides.run.find_tissue", None)  # No slide is read in this process.
    spread = score_slides(scorer, paths, tmp_path / "spread", site=SITE)
    assert [replace(entry, scored_at="") for entry in spread.entries] == [
        replace(entry, scored_at="") for entry in alone.entries
    ]


def die(scorer, item):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_process_stops_the_run_with_a_message(scorer):
    with pytest.raises(PcirError, match="was killed"):
        list(map_slides(scorer, die, [1, 2], processes=2))
