import asyncio
import dataclasses
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import pcir
from pcir.bundle import open_bundle, write_bundle
from pcir.data import Row
from pcir_serving.inference.batcher import Task
from pcir_serving.inference.deployments import Deployment
from pcir_serving.inference.shadow import Shadow
from pcir_serving.settings import Settings
from pcir_serving.state.store import Store
from tests.serving.calls import answer, eventually, metric, npy, post, problem, serving
from tests.toy import write_toy_bundle


@pytest.fixture(scope="module")
def candidate(synthetic_manifest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shadow") / "bundle"
    other = open_bundle(write_toy_bundle(folder, synthetic_manifest, seed=1))
    eager = other.metadata.model_copy(update={"false_alarm_rate": 0.25})
    write_bundle(folder, eager, other.calibration, other.contents())
    return pcir.load(folder, threads=1)


@pytest.mark.system
def test_the_shadow_is_compared_across_workers_and_changes_no_answer(
    toy_bundle, scorer, candidate, normals
):
    def compared():
        return answer(client.get("/v1/shadow"))

    site, patches = "synthetic-b", normals[:96]  # Not its own patches, which would tie.
    expected = scorer.score(patches, site)
    live = np.array([result.is_anomaly for result in expected])
    other = np.array([result.is_anomaly for result in candidate.score(patches, site)])
    assert (live != other).any()
    options = "--workers=2", "--shadow", candidate.bundle.path, "--shadow-share=1"
    with serving(toy_bundle, *options) as (_, client):
        answer(post(client, npy(np.stack(patches)), site="trial", monitor="false"))
        bodies = [
            answer(post(client, npy(part), site=site)) for part in np.split(np.stack(patches), 8)
        ]
        assert {body["revision"] for body in bodies} == {scorer.bundle.revision}
        scores = [result["score"] for body in bodies for result in body["results"]]
        assert scores == pytest.approx([result.score for result in expected])
        eventually(lambda: metric(client, "pcir_shadow_patches_total") == 96)
        assert metric(client, "pcir_patches_total") == 96
        report = compared()
    assert report["shadow"]["revision"] == candidate.bundle.revision
    assert report["sites"] == [
        {
            "site": site,
            "patches": 96,
            "agreement": pytest.approx(np.mean(live == other)),
            "flag_rate": pytest.approx(live.mean()),
            "shadow_flag_rate": pytest.approx(other.mean()),
            "live_only": np.sum(live & ~other),
            "shadow_only": np.sum(other & ~live),
            "calibrated": True,
            "shadow_calibrated": True,
        }
    ]


def test_while_live_work_is_in_flight_the_shadow_scores_nothing_and_sheds(
    scorer, candidate, normals, tmp_path
):
    async def scenario(store):
        # Samples from before a reload wait for the new model's work.
        live = SimpleNamespace(current=Deployment(candidate, store, Settings()))
        shadow = Shadow(candidate, live, Settings(shadow_share=0.5))
        revision = scorer.bundle.revision
        live.current.batcher.idle.clear()
        [result] = scorer.score(normals[:1])
        glass = dataclasses.replace(result, status="background")
        shadow.offer(revision, "a", [Task(Row("", normals[0]), 1)] * 4000, [result, glass] * 2000)
        await asyncio.sleep(0.1)
        busy = shadow.report(scorer.bundle)
        live.current.batcher.idle.set()
        await asyncio.to_thread(eventually, lambda: shadow.report(scorer.bundle)["sites"])
        await shadow.close()
        await live.current.close()
        return busy

    with closing(Store(str(tmp_path))) as store:
        busy = asyncio.run(scenario(store))
    assert not busy["sites"]
    assert busy["shed"] == pytest.approx(1000 - 256, abs=150)  # Over six standard deviations.


def test_without_a_shadow_the_route_says_how_to_get_one(client):
    assert "--shadow" in problem(client.get("/v1/shadow"), 404, "not_found")
