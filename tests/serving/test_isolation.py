"""Servers in namespaces of their own, where the only network is loopback. See isolated.py."""

import re
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.system

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]


@pytest.fixture
def isolated(toy_bundle, synthetic_manifest, tmp_path, pytestconfig):
    if missing := [name for name in ("unshare", "ip", "ss", "strace") if not shutil.which(name)]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    if subprocess.run([*UNSHARE, "true"], check=False).returncode:
        pytest.skip("this system allows no new namespaces")

    def run(scenario, *wrapper):
        (tmp_path / "inside").mkdir()
        command = [*UNSHARE, *wrapper, sys.executable, "-m", "tests.serving.isolated", scenario]
        command += [toy_bundle, synthetic_manifest, tmp_path / "inside"]
        subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=600)

    return run


def test_serving_and_scoring_attempt_no_outside_connection(isolated, tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    isolated("serve_and_score", "strace", "-f", "--seccomp-bpf", "-s0", "-e", calls, "-o", trace)
    aimed_at = set(re.findall(r'htons\((\d+)\)[^"]*"([^"]+)"', trace.read_text()))
    # The test's own calls to the server, and no other: not even a look-up of a name.
    assert [address for _, address in aimed_at] == ["127.0.0.1"]


def test_a_full_disk_does_not_stop_scoring(isolated):
    isolated("full_disk")


def test_without_a_key_no_way_of_starting_answers_beyond_loopback(isolated):
    isolated("open_address")
