import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from pcir import InputError, PcirError, storage
from pcir.storage import atomic_file, atomic_folder, refuse_overwrite, write_file, writer_lock

# Replaces a folder, and kills itself on reaching the Nth line of the storage module.
KILLED_WRITER = """
import itertools, os, signal, sys
from pathlib import Path
from pcir import storage

folder, can_exchange = Path(sys.argv[1]), sys.argv[2] == "True"
if not can_exchange:
    storage._RENAME_EXCHANGE = 1 << 20  # Refused, as on NFS.

def write_until(last):
    lines = itertools.count(1)
    def trace(frame, event, argument):
        if frame.f_code.co_filename == storage.__file__:
            if next(lines) == last:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace
    sys.settrace(trace)
    with storage.atomic_folder(folder, durable=False) as new:
        for name in "ab":
            (new / name).write_text("new")

for line in sys.stdin:
    if not os.fork():
        write_until(int(line))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def write_folder(folder, text):
    with atomic_folder(folder, durable=False) as new:
        for name in "ab":
            (new / name).write_text(text)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_line_leaves_the_old_folder_or_the_new(tmp_path, can_exchange):
    folder, seen = tmp_path / "model", set()
    command = [sys.executable, "-c", KILLED_WRITER, folder, str(can_exchange)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        for line in count(1):
            write_folder(folder, "old")
            assert list(tmp_path.iterdir()) == [folder]  # What the last kill left is gone.
            print(line, file=run.stdin, flush=True)
            status = int(run.stdout.readline())
            if not can_exchange:
                storage.recover_folder(folder)
            seen.add(tuple((folder / name).read_text() for name in "ab"))
            if status != -signal.SIGKILL:
                break
    assert status == 0
    assert seen == {("old", "old"), ("new", "new")}


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_file(target := tmp_path / "table.csv", b"old")

    def fill_the_disk():
        with atomic_file(target) as temporary:
            temporary.write_bytes(b"ne")
            raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        fill_the_disk()
    assert [(path, path.read_bytes()) for path in tmp_path.iterdir()] == [(target, b"old")]


def test_a_file_keeps_its_mode_and_the_link_that_names_it(tmp_path):
    write_file(target := tmp_path / "table.csv", b"old")
    target.chmod(0o640)
    (link := tmp_path / "latest.csv").symlink_to(target)
    write_file(link, b"new")
    assert (link.is_symlink(), target.read_bytes()) == (True, b"new")
    assert target.stat().st_mode & 0o777 == 0o640


def test_writers_that_hold_the_lock_lose_no_update(tmp_path):
    write_file(target := tmp_path / "count", b"0")

    def add_one(_):
        with writer_lock(target):
            write_file(target, b"%d" % (int(target.read_bytes()) + 1), durable=False)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(100)))
    assert target.read_bytes() == b"100"


def test_a_writer_that_will_not_wait_is_turned_away(tmp_path):
    def second_writer():
        with writer_lock(tmp_path / "out", wait=False):
            pass

    with writer_lock(tmp_path / "out"), ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(second_writer).exception(), PcirError)


def test_an_output_aimed_at_an_input_is_refused_under_any_name(tmp_path):
    write_file(manifest := tmp_path / "tiles/manifest.csv", b"path")
    (tmp_path / "soft.csv").symlink_to(manifest)
    os.link(manifest, tmp_path / "hard.csv")
    for name in ("tiles/../tiles/manifest.csv", "soft.csv", "hard.csv", "tiles"):
        with pytest.raises(InputError, match="would destroy"):
            refuse_overwrite(tmp_path / name, [manifest])
    refuse_overwrite(tmp_path / "tiles/scores.csv", [manifest])
