import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from pcir_serving.jobs.files import JobFiles, sweep


def make(root, number, *, results=False, is_old=False):
    files = JobFiles(root, f"{number:032x}")
    files.scratch.mkdir(parents=True)
    files.upload.touch()
    if results:
        files.results("csv").touch()
    if is_old:
        os.utime(files.upload, (0, 0))
    return files


def record(state, *, needs_upload=False):
    return SimpleNamespace(state=state, needs_upload=needs_upload)


def test_a_sweep_deletes_what_dead_workers_left_and_nothing_else(tmp_path):
    running, done, cancelled = make(tmp_path, 0), make(tmp_path, 1, results=True), make(tmp_path, 2)
    arriving, abandoned = make(tmp_path, 3), make(tmp_path, 4, is_old=True)
    (tmp_path / "job-offers").mkdir()
    os.utime(tmp_path / "job-offers", (0, 0))
    jobs = [record("running", needs_upload=True), record("done"), record("cancelled")]
    sweep(tmp_path, {f"{number:032x}": job for number, job in enumerate(jobs)})
    assert [files.upload.exists() for files in (running, arriving, done)] == [True, True, False]
    assert [files.folder.exists() for files in (cancelled, abandoned)] == [False, False]
    assert done.results("csv").exists()
    assert (tmp_path / "job-offers").exists()


def test_results_outlive_a_lost_store_and_their_pixels_do_not(tmp_path):
    files = make(tmp_path, 0, results=True, is_old=True)
    sweep(tmp_path, {})
    assert (files.results("csv").exists(), files.upload.exists()) == (True, False)


def test_a_job_that_is_purged_while_it_runs_goes_once_it_has_stopped(tmp_path):
    files = make(tmp_path, 0, results=True)
    with files.lock(), ThreadPoolExecutor(1) as other:
        other.submit(files.discard).result()
        assert files.upload.exists()
    sweep(tmp_path, {})
    assert not files.folder.exists()
