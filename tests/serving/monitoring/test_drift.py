from datetime import datetime
from urllib.parse import quote

import numpy as np
import pytest

from pcir.data import Row, open_data
from pcir.drift import Window
from pcir.drift.window import ANONYMOUS
from pcir.imaging.decode import read_image
from pcir.imaging.stain import restain
from pcir.imaging.synthetic import write_synthetic
from tests.serving.calls import answer, drift, encode, metric, npy, post, problem
from tests.toy import SIDE

SITE = "synthetic-a"


def send(client, patches, chunk=64, **query):
    for start in range(0, len(patches), chunk):
        answer(post(client, npy(np.stack(patches[start : start + chunk])), **query))


@pytest.fixture
def shuffled(normals):
    """Enough for a full window of patches without slide ids."""
    return list(np.random.default_rng(0).permutation(normals * 2)[:256])


@pytest.fixture(autouse=True)
def _empty_window(client):
    client.delete(f"/v1/drift/{SITE}")


def test_a_first_answer_counts_its_own_patch(client, normals):
    report = answer(post(client, encode(normals[0]), site="New/Scanner 1"))["drift"]
    assert (report["site"], report["state"], report["patches"]) == (
        "new/scanner 1",
        "warming_up",
        1,
    )
    assert report["signals"].keys() == {"acquisition", "features", "anomaly_rate"}
    assert report == drift(client, "NEW/scanner 1")
    assert report in answer(client.get("/v1/drift"))["sites"]


def test_a_large_request_counts_its_own_patches_at_a_busy_site(client, shuffled):
    body = npy(np.stack(shuffled[:128]))
    reports = [answer(post(client, body, site=SITE, slide="s"))["drift"] for _ in range(4)]
    assert [report["patches"] for report in reports] == [128, 256, 384, 512]


def test_a_stain_shift_turns_stable_into_drift(client, shuffled):
    send(client, shuffled, site=SITE)
    assert drift(client, SITE)["state"] == "stable"
    assert metric(client, "pcir_drift_state", site=SITE, state="stable") == 1

    send(client, [restain(patch, 0.6, 1.4) for patch in shuffled], site=SITE)
    report = drift(client, SITE)
    assert report["state"] == "drift"
    assert "acquisition" in report["causes"]
    labels = {"site": SITE, "signal": "acquisition"}
    assert metric(client, "pcir_drift_cause", **labels) == 1
    for name, field in [("pcir_drift_signal", "value"), ("pcir_drift_threshold", "threshold")]:
        assert metric(client, name, **labels) == pytest.approx(
            report["signals"]["acquisition"][field]
        )


def test_unseen_slides_of_a_training_site_stay_quiet(client, tmp_path):
    manifest = write_synthetic(tmp_path / "new.csv", [SITE], slides=12, normal=8, side=SIDE, seed=1)
    slides = {}
    for row in open_data(manifest):
        slides.setdefault(row.slide, []).append(read_image(row.image))
    states = []
    for slide, patches in slides.items():
        send(client, patches, site=SITE, slide=slide)
        states.append(drift(client, SITE)["state"])
    assert states == ["warming_up"] * 7 + ["stable"] * 5


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_any_chunking_gives_the_librarys_report(client, scorer, shuffled, chunk):
    window = Window()
    for _, scored in scorer.stream(Row("", patch, SITE) for patch in shuffled):
        window.extend(ANONYMOUS, [scored.observation])
    expected = scorer.monitor.report(SITE, window)

    send(client, shuffled, chunk, site=SITE)
    report = drift(client, SITE)
    assert (report["state"], report["patches"]) == (expected.state, 256)
    for name, signal in expected.signals.items():
        assert report["signals"][name]["value"] == pytest.approx(signal.value, rel=1e-3, abs=1e-6)


def test_emptying_one_window_leaves_the_others(client, normals):
    for site in ("emptied", "kept"):
        send(client, normals[:3], site=site)
    assert client.delete("/v1/drift/Emptied").status_code == 204
    assert (drift(client, "emptied")["patches"], drift(client, "kept")["patches"]) == (0, 3)
    assert answer(post(client, encode(normals[0]), site="emptied"))["drift"]["patches"] == 1


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_a_site_that_never_sent_is_not_found(client, method):
    assert "nowhere" in problem(client.request(method, "/v1/drift/nowhere"), 404, "not_found")


def test_the_history_has_each_change_of_state(client, shuffled):
    send(client, shuffled, site=SITE)
    drift(client, SITE)  # Stores what is waiting, so that the stable window gets its point.
    send(client, [restain(patch, 0.6, 1.4) for patch in shuffled], site=SITE)
    latest = drift(client, SITE)["signals"]["acquisition"]
    points = answer(client.get(f"/v1/drift/{SITE.upper()}/history"))["points"]
    assert "stable" in [point["state"] for point in points]
    assert points[-1]["state"] == "drift"
    assert points[-1]["signals"]["acquisition"].items() <= latest.items()
    times = [datetime.fromisoformat(point["time"]) for point in points]
    assert times == sorted(times)
    assert times[0].tzinfo
    problem(client.get("/v1/drift/nowhere/history"), 404, "not_found")


def test_an_empty_name_does_not_empty_the_default_window(client):
    problem(client.delete("/v1/drift/"), 422, "invalid_parameter")


def grey(patches):
    return [np.repeat(patch[..., 1:2], 3, axis=-1) for patch in patches]


def test_one_bad_slide_alarms_in_its_own_answer_and_can_be_asked_about(client, shuffled):
    send(client, shuffled[:16], site=SITE, slide="A1", patient="sound")
    body = npy(np.stack(grey(shuffled[:16])))
    report = answer(post(client, body, site=SITE, slide="A1", patient="broken"))["drift"]
    assert (report["state"], report["causes"][0]) == ("drift", "acquisition")
    assert "greyscale" in report["message"]
    (bad,) = report["bad_slides"]
    assert (bad["slide"], bad["patient"], bad["first_seen"]) == (None, None, report["since"])
    assert metric(client, "pcir_drift_unusable_slides", site=SITE) == 1

    for slide in range(8):
        send(client, shuffled[16 + 8 * slide :][:8], site=SITE, slide=f"later-{slide}")
    assert drift(client, SITE)["bad_slides"] == []

    def ask(**query):
        return answer(client.get("/v1/slides", params={"site": SITE, **query}))["slides"]

    assert [slide["quality"] for slide in ask(slide="A1")] == ["unusable", "ok"]
    assert ask(slide="A1", patient="broken") == ask(patient="broken") == [bad]
    assert [slide["patches"] for slide in ask(slide="later-7")] == [8]
    assert ask(slide="never sent") == []


def test_blank_slides_after_sound_ones_are_drift(client, shuffled):
    send(client, shuffled, site=SITE)
    send(client, [np.full_like(shuffled[0], 250)] * 16, site=SITE, slide="blank")
    assert drift(client, SITE)["causes"] == ["background"]
    assert metric(client, "pcir_drift_cause", site=SITE, signal="background") == 1


def test_trial_patches_are_judged_alone_and_leave_no_trace(client, shuffled):
    body = npy(np.stack(grey(shuffled[:16])))
    assert answer(post(client, body, site="trial", monitor=False))["drift"]["state"] == "drift"
    problem(client.get("/v1/drift/trial"), 404, "not_found")


@pytest.mark.parametrize("site", ["lab/history", "a/history/history", "a/../b", "50%2Fhistory"])
def test_any_site_name_reaches_its_own_report_history_and_reset(client, normals, site):
    send(client, normals[:2], site=site)
    url = f"/v1/drift/{quote(site, safe='')}"
    report = answer(client.get(url))
    assert (report["site"], report["patches"]) == (site.lower(), 2)
    assert client.delete(url).status_code == 204
    assert [point["event"] for point in answer(client.get(f"{url}/history"))["points"]] == [
        None,
        "reset",
    ]
