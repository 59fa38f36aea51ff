import os

import pytest

from pcir.runtimes.cores import available_cores

V1, V2 = "4:memory:/other\n3:cpu,cpuacct:/pods/one\n", "0::/pods/one\n"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (None, {}, 8),
        (V2, {"pods/one/cpu.max": "max 100000"}, 8),
        (V2, {"pods/one/cpu.max": "300000 100000"}, 3),
        (V2, {"pods/one/cpu.max": "10000 100000"}, 1),
        (V2, {"pods/one/cpu.max": "6400000 100000"}, 8),
        (V2, {"pods/one/cpu.max": "max 100000", "pods/cpu.max": "150000 100000"}, 2),
        ("0::/\n", {"cpu.max": "400000 100000"}, 4),
        (V1, v1("cpu/pods/one", "-1"), 8),
        (V1, v1("cpu/pods/one", "200000"), 2),
        (V1, v1("cpu", "500000"), 5),  # As Docker mounts it.
        (V1, v1("cpu/other", "100000"), 8),
    ],
)
def test_the_lower_of_affinity_and_limit_counts(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_cores(tmp_path) == cores
