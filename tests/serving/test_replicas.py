"""Two servers that share a real PostgreSQL. The last test kills one of them."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from pcir_serving.state.store import StateStoreError, Store
from tests.serving.calls import (
    answer,
    drift,
    encode,
    ended,
    eventually,
    job,
    long_archive,
    metric,
    post,
    problem,
    rows_of,
    serving,
    submit,
    zipped,
)
from tests.serving.postgres import PASSWORD, running_postgres

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as postgres:
        yield postgres


@pytest.fixture(scope="module")
def replicas(postgres, toy_bundle, tmp_path_factory):
    """The first starts while the store is down."""
    options = ["--job-folder", tmp_path_factory.mktemp("jobs"), "--job-lease-seconds=3"]
    env = {"PCIR_STATE": postgres.url}
    with ExitStack() as stack:
        postgres.crash()
        first = stack.enter_context(serving(toy_bundle, *options, env=env))
        postgres.start()
        both = [first, stack.enter_context(serving(toy_bundle, *options, env=env))]
        yield both
        for server, _ in both:
            assert PASSWORD not in server.log()
            assert "Traceback" not in server.log()


@pytest.fixture
def clients(replicas):
    return [client for _, client in replicas]


def test_they_share_drift(clients, normals):
    first, second = clients
    image = encode(normals[0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: answer(post(clients[n % 2], image, site="tromsø")), range(60)))
    eventually(lambda: drift(first, "tromsø")["patches"] == 60)
    assert drift(first, "tromsø") == drift(second, "tromsø")
    assert answer(second.get("/v1/drift/tromsø/history"))["points"]
    assert second.delete("/v1/drift/tromsø").status_code == 204
    assert drift(first, "tromsø")["patches"] == 0


def test_they_share_jobs(clients, normals):
    first, second = clients
    assert len(rows_of(second, submit(first, long_archive(normals[0], 3)))) == 3
    assert "no PNG" in ended(second, submit(first, zipped({"a.txt": ""})), "failed")["message"]
    long = submit(first, long_archive(normals[0], 20_000))
    assert answer(second.delete(f"/v1/jobs/{long}"))["state"] == "cancelled"
    assert answer(first.get("/v1/jobs")) == answer(second.get("/v1/jobs"))
    assert metric(second, "pcir_jobs") == 3


def test_scoring_and_jobs_outlast_the_store(clients, postgres, normals):
    id = submit(clients[0], long_archive(normals[0], 3000))
    eventually(lambda: job(clients[0], id)["state"] == "running")
    postgres.crash()
    try:
        for client in clients:
            body = answer(post(client, encode(normals[0]), site="outage"))
            assert (body["results"][0]["status"], body["drift"]["state"]) == ("ok", "unavailable")
            assert PASSWORD not in problem(client.get("/v1/jobs"), 503, "state_unavailable")
            assert metric(client, "pcir_state_up") == 0
            assert client.get("/readyz").status_code == 200
        answer(clients[0].post("/v1/model/reload"))
    finally:
        postgres.start()
    for client in clients:
        eventually(lambda client=client: metric(client, "pcir_state_up") == 1)
    assert drift(clients[1], "outage")["patches"] >= 1
    assert len(rows_of(clients[1], id)) == 3000


def test_a_wrong_password_and_a_silent_host_are_errors_not_waits(postgres):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        elsewhere = postgres.url.replace(str(postgres.port), str(silent.getsockname()[1]))
        wrong = postgres.url.replace(PASSWORD, f"{PASSWORD}-not")
        for url, reason in [(elsewhere, "timeout"), (wrong, "authentication failed")]:
            with (
                closing(Store(url)) as store,
                pytest.raises(StateStoreError, match=reason) as raised,
                store.transaction(),
            ):
                pass
            assert PASSWORD not in str(raised.value)


def test_a_job_goes_on_at_the_other_when_one_dies(replicas, normals):
    id = submit(replicas[0][1], long_archive(normals[0], 12_000))
    eventually(lambda: job(replicas[0][1], id)["done"] > 0)
    (_, survivor), (doomed, _) = sorted(replicas, key=lambda r: f"Job {id} is" in r[0].log())
    [worker] = doomed.workers()
    doomed.process.kill()
    worker.kill()
    assert [row["slide"] for row in rows_of(survivor, id)] == [f"s{n}" for n in range(12_000)]
    assert job(survivor, id)["summary"]["resumed"] > 0
