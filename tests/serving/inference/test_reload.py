"""Reloading, rolling back, and switching to the shadow."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import pcir
from pcir.bundle import open_bundle, write_bundle
from pcir.bundle.metadata import Check
from pcir_serving import preflight
from pcir_serving.inference.revisions import first_bundle
from pcir_serving.settings import Settings
from tests import commands
from tests.serving.calls import (
    answer,
    await_more,
    drift,
    encode,
    eventually,
    in_thread,
    job,
    long_archive,
    post,
    problem,
    rows_of,
    serving,
    submit,
    under_load,
)
from tests.serving.postgres import running_postgres
from tests.toy import write_toy_bundle


@pytest.fixture
def old(toy_bundle, tmp_path):
    return open_bundle(shutil.copytree(toy_bundle, tmp_path / "served"))


@pytest.fixture(scope="module")
def new(synthetic_manifest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("newer") / "bundle"
    return open_bundle(write_toy_bundle(folder, synthetic_manifest, seed=1))


def put(bundle, folder, *, sites=None, check=None, contents=None):
    """Write a bundle, or a variant of it, in place of what is in a folder."""
    kept = {site: bundle.calibration.sites[site] for site in sites or bundle.calibration.sites}
    metadata = bundle.metadata.model_copy(update={"check": check or bundle.metadata.check})
    contents = contents or bundle.contents()
    shutil.rmtree(folder, ignore_errors=True)
    return write_bundle(folder, metadata, replace(bundle.calibration, sites=kept), contents)


def checked(low):
    return Check(verdict="fails_baseline", message="Poor.", auroc=0.6, auroc_interval=(low, 0.7))


def revision(client):
    return answer(client.get("/v1/model"))["revision"]


def replace_worker(server):
    [worker, *_] = before = server.workers()
    worker.kill()
    eventually(lambda: server.log().count(" is ready") > len(before))


@pytest.mark.system
def test_every_worker_changes_model_and_no_request_fails(old, new, normals):
    image = encode(normals[0])
    scores = {each.model: pcir.load(each.path).score([image])[0].score for each in (old, new)}

    with serving(old.path, "--workers=2") as (server, client):
        for _ in range(3):
            answer(post(client, image, site="quiet"))
        with under_load(lambda: post(client, image, site="busy"), threads=2) as responses:
            (old.path / "scorer.onnx").write_bytes(b"damaged")
            with ThreadPoolExecutor(2) as pool:
                both = pool.map(client.post, ["/v1/model/reload"] * 2)
                rival, refused = sorted(both, key=lambda response: response.status_code)
            assert "is damaged" in problem(refused, 422, "bad_bundle")
            assert rival.status_code in (409, 422)
            await_more(responses)
            assert {answer(each)["model"] for each in responses[:]} == {old.model}

            put(new, old.path)
            id = submit(client, long_archive(normals[0], 500))
            eventually(lambda: job(client, id)["state"] != "queued")
            assert answer(client.post("/v1/model/reload"))["model"] == new.model
            assert server.log().count(f"Now serving toy {new.model:.12}") == 2
            await_more(responses)

        bodies = list(map(answer, responses))
        assert bodies[-1]["model"] == new.model
        for body in bodies:
            assert body["results"][0]["score"] == pytest.approx(scores[body["model"]])
            assert body["drift"]["state"] != "unavailable"
        found = [float(row["score"]) for row in rows_of(client, id)]
        assert found == pytest.approx([scores[job(client, id)["model"]]] * 500)

        # The old model's window says nothing of the new one's features. Its history stays.
        problem(client.get("/v1/drift/quiet"), 404, "not_found")
        assert answer(client.get("/v1/drift/quiet/history"))["points"]
        assert answer(post(client, image, site="quiet"))["drift"]["patches"] == 1

        # A worker that is started again serves the model in service, whatever is at the path.
        assert old.revision in commands.pcir("rollback", server.url).stdout
        assert drift(client, "quiet")["patches"] == 3
        replace_worker(server)
        assert server.log().count(f"is ready: toy {old.model:.12}") == 3
        assert "Traceback" not in server.log()


def test_a_bundle_that_cannot_be_loaded_leaves_nothing_behind(old, new, tmp_path):
    with in_thread(old.path, state=str(tmp_path / "state")) as (_, client):
        # Its hashes are right, so only loading it shows what is wrong.
        put(new, old.path, contents={"scorer.onnx": b"no graph"})
        assert "state" not in problem(client.post("/v1/model/reload"), 422, "bad_bundle")
        assert revision(client) == old.revision
        problem(client.post("/v1/model/rollback"), 404, "not_found")
        assert len(list((tmp_path / "state").rglob("scorer.onnx"))) == 1


def test_losing_a_sites_calibration_needs_force(old):
    with in_thread(old.path) as (server, client):
        assert answer(client.post("/v1/model/reload?keep_sites=true"))["warning"] is None
        fewer = put(old, old.path, sites=["synthetic-a"])
        for query in ("", "keep_sites=false", "keep_sites=true&force=true"):
            refused = client.post(f"/v1/model/reload?{query}")
            assert "'synthetic-b'" in problem(refused, 409, "calibration_lost")
        assert revision(client) == old.revision

        forced = answer(client.post("/v1/model/reload?force=true"))
        assert (forced["lost_sites"], forced["revision"]) == (["synthetic-b"], fewer.revision)
        assert forced["warning"] in server.log()
        assert "synthetic-b" in answer(client.post("/v1/model/rollback"))["sites"]


def test_a_model_at_chance_needs_force_and_one_that_loses_to_colour_does_not(old, new, tmp_path):
    with in_thread(old.path) as (_, client):
        put(new, old.path, check=checked(0.5))
        assert "0.60" in problem(client.post("/v1/model/reload"), 409, "no_better_than_chance")
        settings = Settings(bundle=str(old.path), state=str(tmp_path / "state"))
        with pytest.raises(pcir.InputError, match=r"no better than chance.*--force"):
            preflight.check(settings)
        preflight.check(settings.model_copy(update={"force": True}))
        assert answer(client.post("/v1/model/reload?force=true"))["model"] == new.model
        put(new, old.path, check=checked(0.51))
        answer(client.post("/v1/model/reload"))


def test_a_rollback_outlasts_a_restart_until_the_path_has_another_bundle(old, new, tmp_path):
    def restarted():
        return in_thread(old.path, state=str(tmp_path / "state"), audit_log=tmp_path / "audit")

    with restarted() as (_, client):
        assert answer(client.get("/v1/model"))["previous"] is None
    put(new, old.path)
    with restarted() as (_, client):
        assert answer(client.get("/v1/model"))["previous"]["revision"] == old.revision
        answer(client.post("/v1/model/reload"))  # The same revision again replaces no earlier one.
        assert answer(client.post("/v1/model/rollback"))["revision"] == old.revision
    moved = shutil.copytree(tmp_path / "state", tmp_path / "moved")
    (tmp_path / "state").rename(tmp_path / "aside")
    with in_thread(old.path, state=moved) as (_, client):
        assert revision(client) == old.revision
    (tmp_path / "aside").rename(tmp_path / "state")
    with restarted() as (server, client):
        assert revision(client) == old.revision
        assert "stays until a reload" in server.log()
    third = put(new, old.path, sites=["synthetic-a"])
    with restarted() as (_, client):
        assert revision(client) == third.revision
    assert len(list((tmp_path / "state").rglob("scorer.onnx"))) == 2
    line = json.loads((tmp_path / "audit").read_text().splitlines()[-1])
    facts = line["event"], line["key"], line["previous"], line["revision"]
    assert facts == ("rollback", "anonymous", new.revision, old.revision)


def test_a_restart_on_any_port_does_not_bring_back_what_was_rolled_back(old, new, tmp_path):
    def started(bundle, **settings):
        return in_thread(bundle, state=tmp_path / "state", **settings)

    with started(old.path, shadow=str(new.path)) as (_, client):
        answer(client.post("/v1/shadow/switch"))
        put(new, old.path)  # To make the switch last, with no reload.
        answer(client.post("/v1/model/rollback"))
    for port in (3000, 3001):
        with started(old.path, port=port) as (_, client):
            assert revision(client) == old.revision
    with started(old.path) as (_, client):
        assert answer(client.post("/v1/model/reload"))["revision"] == new.revision
    with started(old.path) as (_, client):
        assert revision(client) == new.revision


def test_another_server_serves_the_bundle_that_it_is_given(old, new, tmp_path):
    def started(bundle, **settings):
        return in_thread(bundle, state=tmp_path / "state", **settings)

    with started(old.path, shadow=str(new.path)) as (_, client):
        answer(client.post("/v1/shadow/switch"))
        with started(old.path, port=3001) as (_, beside):
            assert revision(beside) == old.revision
        answer(client.post("/v1/model/rollback"))
    with started(new.path) as (_, client):
        assert revision(client) == new.revision


@pytest.mark.parametrize("rest", [{}, {"live": {}}, {"live": {"folder": 1}, "scratch": 1}])
def test_a_damaged_record_of_another_server_does_not_stop_a_start(old, tmp_path, rest):
    (other := tmp_path / "state/served-3001").mkdir(parents=True)
    (other / "in-service.json").write_text(json.dumps({"format_version": 1} | rest))
    with in_thread(old.path, state=tmp_path / "state") as (_, client):
        assert revision(client) == old.revision


@pytest.mark.parametrize("text", ["", '{"format_version": 1}'])
def test_a_server_whose_own_record_is_damaged_does_not_guess_its_model(old, tmp_path, text):
    (own := tmp_path / "state/served-3000").mkdir(parents=True)
    (own / "in-service.json").write_text(text)
    settings = Settings.of(bundle=str(old.path), state=str(own.parent), port=3000)
    with pytest.raises(pcir.InputError, match=r"in-service\.json is damaged"):
        first_bundle(settings)


@pytest.mark.system
def test_a_replica_with_no_shadow_leaves_anothers_alone(old, new, tmp_path):
    def replica(**settings):
        return in_thread(old.path, state=postgres.url, job_folder=tmp_path / "jobs", **settings)

    with running_postgres() as postgres, replica(shadow=str(new.path)) as (_, first):
        with replica(port=3001) as (_, second):
            assert second.get("/v1/shadow").status_code == 404
            assert answer(first.post("/v1/shadow/switch"))["revision"] == new.revision
        [copies] = (tmp_path / "jobs").glob("served-*")
        assert copies.stat().st_mode & 0o777 == 0o700


@pytest.mark.system
def test_a_change_reaches_every_replica_and_outlasts_them(old, new, tmp_path):
    def replica(bundle=old.path, port=3000):
        return in_thread(bundle, state=postgres.url, job_folder=tmp_path / "jobs", port=port)

    with running_postgres() as postgres:
        with replica() as (_, first), replica(port=3001) as (_, second):
            put(new, old.path)
            answer(first.post("/v1/model/reload"))
            eventually(lambda: revision(second) == new.revision)
            answer(second.post("/v1/model/rollback"))
            eventually(lambda: revision(first) == old.revision)
            third = put(new, tmp_path / "another", sites=["synthetic-a"])
            with replica(third.path) as (_, other):
                assert (revision(other), revision(first)) == (third.revision, old.revision)
        with replica(port=3002) as (_, client):
            assert revision(client) == old.revision
            assert answer(client.get("/v1/model"))["previous"]["revision"] == new.revision

        with in_thread(third.path, state=postgres.url, shadow=str(new.path)) as (_, alone):
            assert "--job-folder" in problem(alone.post("/v1/shadow/switch"), 409, "conflict")
            answer(alone.post("/v1/shadow/switch?force=true"))
        with in_thread(third.path, state=postgres.url) as (_, alone):
            assert revision(alone) == new.revision


def test_a_misspelt_option_is_refused(client):
    refused = client.post("/v1/model/reload?keepsites=1")
    assert "keepsites" in problem(refused, 422, "invalid_parameter")


def test_the_shadow_shows_its_check_and_is_switched_to_in_one_step(old, new, tmp_path):
    candidate = put(new, tmp_path / "candidate", sites=["synthetic-a"], check=checked(0.4))
    with in_thread(old.path, shadow=str(candidate.path)) as (server, _):
        shutil.rmtree(candidate.path)
        with pcir.Client(server.url) as client:
            report = client.shadow()
            assert (report["check"]["auroc"], report["lost_sites"]) == (0.6, ["synthetic-b"])
            assert "synthetic-b" in report["refusal"]
            assert "no better than chance" in report["refusal"]
            with pytest.raises(pcir.PcirError, match="unless forced"):
                client.switch_to_shadow()
            assert client.switch_to_shadow(force=True)["revision"] == candidate.revision
            assert client.shadow()["is_live"]
            assert client.rollback()["revision"] == old.revision


@pytest.mark.parametrize("to", ["/etc", "../model", ""])
def test_a_caller_cannot_name_a_path_to_reload(client, to):
    problem(client.post("/v1/model/reload", params={"to": to}), 422, "invalid_parameter")
