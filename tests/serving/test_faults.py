"""A worker killed, and then the server stopped, under load and in the middle of a job."""

import json
import time

import httpx
import pytest

from tests.serving.calls import (
    PATIENCE,
    answer,
    drift,
    encode,
    eventually,
    job,
    long_archive,
    metric,
    post,
    rows_of,
    serving,
    submit,
    under_load,
)

pytestmark = pytest.mark.system

ROWS, CALLERS = 5000, 3


def answered(outcomes):
    """How many were. Whatever was answered at all must have been scored."""
    responses = [each for each in outcomes[:] if isinstance(each, httpx.Response)]
    return len(list(map(answer, responses)))


def check_resumed(client, id):
    assert [row["slide"] for row in rows_of(client, id)] == [f"s{n}" for n in range(ROWS)]
    assert 0 < job(client, id)["summary"]["resumed"] < ROWS


@pytest.fixture
def options(tmp_path):
    return ["--state", tmp_path, "--job-lease-seconds=2"]


def test_a_kill_and_a_stop_lose_no_job_and_no_count(toy_bundle, normals, options):
    image = encode(normals[0])
    with serving(toy_bundle, *options) as (server, client):
        [worker] = server.workers()
        with under_load(lambda: post(client, image, site="a", slide="s"), CALLERS) as outcomes:
            id = submit(client, long_archive(normals[0], ROWS))
            eventually(lambda: job(client, id)["done"] > 0)
            stored = drift(client, "a")["patches"]
            before = answered(outcomes)
            worker.kill()
            eventually(lambda: answered(outcomes) > before + 2 * CALLERS)

        # Only the requests in the dead worker's hands failed, and only they may be miscounted.
        scored = answered(outcomes)
        assert len(outcomes) - scored <= CALLERS
        assert scored <= metric(client, "pcir_patches_total", site="a") <= len(outcomes)
        assert metric(client, "pcir_workers") == 1
        assert stored < drift(client, "a")["patches"] <= len(outcomes)

        check_resumed(client, id)

        with under_load(lambda: post(client, image, site="b", slide="s"), CALLERS) as outcomes:
            id = submit(client, long_archive(normals[0], ROWS))
            eventually(lambda: job(client, id)["done"] > 0)
            server.process.terminate()
            assert server.process.wait(PATIENCE) == 0
        lines = list(map(json.loads, server.log().splitlines()))
        assert {line["level"] for line in lines} == {"info"}
        assert lines[-1]["message"] == f"Job {id} is queued."

    with serving(toy_bundle, *options) as (_, client):
        assert drift(client, "b")["patches"] == answered(outcomes)
        check_resumed(client, id)


def test_a_kill_loses_at_most_the_last_second_of_drift(toy_bundle, normals):
    image = encode(normals[0])

    def loses_nothing(site):
        """Sends until the worker holds patches that the store lacks, a second before the kill."""
        sent = stored = 0
        while stored == sent:
            stored = answer(post(client, image, site=site, slide="s"))["drift"]["patches"]
            sent += 1
        [worker] = server.workers()
        time.sleep(1)  # With no call meanwhile, as asking for drift has it stored.
        worker.kill()
        eventually(lambda: server.workers() not in ([], [worker]))
        return drift(client, site)["patches"] == sent

    with serving(toy_bundle) as (server, client):
        assert list(map(loses_nothing, "abc")) == [True] * 3
