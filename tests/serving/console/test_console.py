"""The console, in Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from pcir.imaging.heatmaps import HeatScale, draw_heat
from pcir.imaging.stain import restain
from pcir.imaging.synthetic import synthetic_patch
from tests.serving.calls import answer, drift, encode, eventually, npy, post, zipped
from tests.serving.console.steps import (
    HOSTILE,
    KEY,
    drop,
    enter_key,
    pixels_of,
    saved,
    upload,
    visit,
)
from tests.toy import AT_CHANCE, SIDE

pytestmark = pytest.mark.system


def start_job(page, files, site=""):
    page.get_by_label("zip or tar").set_input_files(upload("patches.zip", zipped(files)))
    page.get_by_label("Site for the job").fill(site)
    with page.expect_response(lambda response: response.request.method == "POST") as posted:
        page.get_by_role("button", name="Start job").click()
    job = posted.value.headers["location"].rpartition("/")[2]
    return job, page.get_by_role("listitem").filter(has_text=job)


def test_the_page_has_a_strict_policy_and_only_its_own_files(client):
    policy = client.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert not re.search(r"unsafe|\*|:", policy)
    for path in ("__init__.py", "..%2F__init__.py", "%2e%2e/settings.py"):
        assert client.get(f"/console/{path}").status_code == 404


def test_the_api_docs_ask_for_the_key_and_list_the_routes(locked):
    locked.goto(f"{locked.url}docs")
    enter_key(locked, KEY)
    expect(locked.get_by_text("/v1/worklist/backlog")).to_be_visible()


def test_the_key_is_asked_for_and_kept_for_the_tab_only(locked):
    enter_key(locked, "wrong")
    expect(locked.get_by_text("The server refused that key.")).to_be_visible()
    enter_key(locked, KEY)
    expect(locked.locator("#serving")).to_contain_text(" · ")
    locked.reload()
    expect(locked.locator("#serving")).to_contain_text(" · ")
    assert locked.context.storage_state() == {"cookies": [], "origins": []}

    other = locked.context.new_page()
    other.goto(locked.url)
    expect(other.get_by_label("API key")).to_be_visible()

    locked.get_by_role("button", name="Forget key").click()
    expect(locked.get_by_label("API key")).to_be_visible()
    expect(locked.locator("#serving")).to_be_empty()


def test_patches_show_their_verdicts_on_the_fixed_heat_scale(page, client, scorer, normals):
    calm = min(normals[:16], key=lambda patch: scorer.score([patch])[0].score)
    odd = calm.copy()
    odd[:16, 32:] = np.random.default_rng(0).integers(0, 2, (16, 16, 1)) * 255
    visit(page, "Score")
    page.get_by_label("Site", exact=True).fill(HOSTILE)
    page.get_by_label("Drop patches").set_input_files(
        [
            upload("broken.png", encode(calm)[:100]),
            upload("region.png", encode(np.tile(calm, (16, 16, 1)))),
            upload("=calm.tif", encode(calm, "TIFF")),
            upload(HOSTILE, encode(odd)),
        ]
    )
    expect(page.get_by_role("status")).to_contain_text(
        f"1 of 2 tissue patches flagged at {HOSTILE}. 2 files rejected."
    )
    cards = page.locator("#results li")
    expect(cards.locator("bdi")).to_have_text([HOSTILE, "=calm.tif", "broken.png", "region.png"])
    expect(cards.locator(".badge")).to_have_text(["flagged", "not flagged", "rejected", "rejected"])
    expect(cards.nth(3)).to_contain_text("under Jobs")
    assert "normal" not in page.locator("#score-view").inner_text()
    tiff = pixels_of(cards.nth(1).get_by_label("The patch"))
    assert tiff.mean(axis=(0, 1)) == pytest.approx(calm.mean(axis=(0, 1)), abs=2)

    [result] = scorer.score([odd], site="synthetic-a", heatmap=True)
    scale = HeatScale.of(scorer.bundle.calibration.of("synthetic-a"), scorer.false_alarm_rate)
    plain = pixels_of(cards.first.get_by_label("The patch"))
    expected = np.array(draw_heat(plain, result.heatmap, result.score, True, scale), float)
    heat = pixels_of(page.get_by_label("Its heat map"))  # Only the flagged patch has one.
    assert np.abs(heat - expected).mean() < 0.2 * np.abs(plain - expected).mean()

    rows = saved(page, page.get_by_role("button", name="Save as CSV"))
    assert (float(rows[0]["score"]), rows[1]["path"]) == (pytest.approx(result.score), "'=calm.tif")
    assert HOSTILE not in [report["site"] for report in answer(client.get("/v1/drift"))["sites"]]
    page.get_by_role("button", name="Compare with training patches").click()
    expect(page.locator("#nearest figure")).to_have_count(4)
    expect(page.get_by_label("Site", exact=True)).to_have_value("")


def test_a_dropped_folder_is_scored_and_labelled_by_its_own_paths(page, client, tmp_path):
    (tmp_path / "case/left").mkdir(parents=True)
    patch = synthetic_patch(np.random.default_rng(0), side=2 * SIDE)
    (tmp_path / "case/left/a.png").write_bytes(encode(patch))
    (tmp_path / "case/notes.txt").touch()
    visit(page, "Score")
    page.get_by_label("Site", exact=True).fill("constructor")  # Which every object seems to have.
    page.get_by_label("Where the files are kept").fill("/archive")
    drop(page, tmp_path / "case")
    expect(page.get_by_role("status")).to_contain_text("1 other file passed over")
    expect(page.locator("#score-warnings")).to_contain_text("This site is not calibrated")
    page.get_by_role("button", name="No lesion").click()
    expect(page.get_by_role("button", name="No lesion", pressed=True)).to_be_visible()
    manifest = client.get("/v1/feedback?site=constructor&format=csv").text
    assert manifest.splitlines()[1] == "/archive/case/left/a.png,constructor,,,0,selected,,0.5"
    page.get_by_role("button", name="Remove").click()
    expect(page.get_by_role("button", name="No lesion", pressed=False)).to_be_visible()
    assert answer(client.get("/v1/feedback/labels?site=constructor")) == []


def test_a_sample_of_patches_survives_a_reload_in_its_tab_only(page, normals):
    visit(page, "Score")
    files = [upload(f"{n}.png", encode(normals[n])) for n in range(3)]
    page.get_by_label("Drop patches").set_input_files(files)
    expect(page.locator("#results li")).to_have_count(3)
    view = visit(page, "Review")
    view.get_by_label("Draw from").select_option(label="The patches under Score")
    view.get_by_role("button", name="Draw 24 tiles").click()
    view.get_by_role("button", name="No lesion").first.click()
    expect(view).to_contain_text("1 of 3 labelled")
    page.reload()
    expect(view.get_by_role("button", name="No lesion", pressed=True)).to_have_count(1)
    assert page.context.storage_state()["origins"] == []


def test_a_request_can_be_cancelled(page, normals):
    visit(page, "Score")
    page.route("**/v1/score?*", lambda route: None)  # It is never sent on.
    page.get_by_label("Drop patches").set_input_files([upload("a.png", encode(normals[0]))])
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("status")).to_have_text("Cancelled.")
    expect(page.locator("#error")).to_be_hidden()


def test_drift_is_followed_explained_and_reset(page, client, normals):
    patches = np.random.default_rng(0).permutation(normals * 2)[:256]
    answer(post(client, npy(patches), site="synthetic-a"))
    answer(post(client, npy(patches[:1]), site=HOSTILE))
    eventually(lambda: drift(client, "synthetic-a")["state"] == "stable")
    view = visit(page, "Drift")
    row = view.get_by_label("Sites").get_by_role("row").filter(has_text="synthetic-a")
    expect(row).to_contain_text("stable")
    row.get_by_role("button").press("Enter")

    shifted = np.stack([restain(patch, 0.6, 1.4) for patch in patches])
    answer(post(client, npy(shifted), site="synthetic-a"))
    expect(row.locator(".badge")).to_have_text("drift")
    expect(row.get_by_role("button")).to_be_focused()
    expect(view.locator(".notice")).to_contain_text(re.compile(r"since .*(paler|darker).*Ask the"))
    expect(view.get_by_label("Slides behind the alarm")).to_be_visible()
    visit(page, "Score")
    page.get_by_label("Site", exact=True).fill("synthetic-a")
    page.get_by_label("Drop patches").set_input_files([upload("a.png", encode(normals[0]))])
    page.get_by_role("link", name="See what moved").click()

    view.get_by_role("button", name="Reset its window").click()
    page.get_by_role("button", name="Reset", exact=True).click()
    expect(view.locator(".notice")).to_contain_text("needs 8 more slides")
    answer(post(client, npy(patches), site="synthetic-a"))
    chart = view.get_by_role("img", name="Stain and focus was last")
    expect(chart.get_by_text("reset")).to_be_visible()
    expect(chart.locator(".value")).to_have_count(2)  # No line crosses the reset.

    view.get_by_role("button", name=HOSTILE).click()
    expect(view.get_by_role("heading", name="over time")).to_have_text(f"{HOSTILE} over time")


def test_a_job_is_uploaded_summed_up_downloaded_and_deleted(page, client, normals):
    visit(page, "Jobs")
    files = {f"{n}.png": encode(normals[n]) for n in range(5)} | {"notes.pdf": b""}
    job, card = start_job(page, files, HOSTILE)
    expect(card).to_contain_text(re.compile(r"patches\.zip.*5 images.*Passed over: .* \(1\)"))
    expect(card).to_contain_text("5 of 5 patches")
    expect(card.get_by_role("rowheader")).to_have_text(HOSTILE)
    rows = saved(page, card.get_by_role("button", name="Download"))
    assert [row["status"] for row in rows] == ["ok"] * 5
    card.get_by_role("button", name="Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(card).to_have_count(0)
    assert client.get(f"/v1/jobs/{job}").status_code == 404


def test_a_job_shows_its_progress_and_is_cancelled(page, client, normals):
    visit(page, "Jobs")
    large = encode(np.tile(normals[0], (5, 5, 1)))
    job, card = start_job(page, {"a.png": large, "manifest.csv": "path\n" + "a.png\n" * 20_000})
    expect(card.get_by_role("progressbar")).to_have_attribute("max", "20000")
    card.get_by_role("button", name="Cancel").click()
    expect(card.locator(".badge")).to_have_text("cancelled")
    assert answer(client.get(f"/v1/jobs/{job}"))["state"] == "cancelled"


def test_errors_say_why_in_view_and_then_go(page):
    visit(page, "Jobs")
    _, card = start_job(page, {"../<b id=injected>.png": b""})
    expect(card).to_contain_text("<b id=injected>.png' leads out of the archive")
    page.get_by_label("zip or tar").set_input_files([upload(f"{n}.dcm", b"") for n in range(2)])
    expect(page.get_by_role("alert")).to_contain_text("0.dcm is part of a slide")
    page.get_by_label("zip or tar").set_input_files(upload("notes.txt", b"no archive"))
    page.get_by_label("Site for the job").fill("first")
    page.get_by_role("button", name="Start job").click()
    expect(page.locator("#upload-faults")).to_contain_text("notes.txt: It is no slide or archive")
    expect(page.get_by_label("Site for the job")).to_have_value("first")  # For another try.
    page.get_by_label("zip or tar").set_input_files(upload("other.tif", b""))
    expect(page.get_by_label("Site for the job")).to_have_value("")
    page.get_by_label("a path on the server").fill("/")
    page.get_by_role("button", name="Start job").click()
    expect(page.get_by_role("alert")).to_contain_text("outside the folders that this server may")
    page.set_viewport_size({"width": 400, "height": 300})
    page.locator("footer").scroll_into_view_if_needed()
    expect(page.get_by_role("alert")).to_be_in_viewport()
    visit(page, "Model")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_the_card_names_the_model_its_check_and_its_shadow(page, client, scorer, normals):
    expect(page.get_by_text("This model failed its check.")).to_be_visible()
    view = visit(page, "Model")
    expect(page.locator("#verdict")).to_have_text(f"Failed its check. {HOSTILE}")
    expect(view).to_contain_text(scorer.bundle.model)
    expect(view.get_by_label("Calibration").get_by_role("rowheader", name=HOSTILE)).to_be_visible()
    model = answer(client.get("/v1/model"))
    fitted = sum(site["fitted"] for site in model["data"]["sites"].values())
    for fact in (model["name"], model["revision"], model["created"][:4], f"on{fitted} patches"):
        expect(view).to_contain_text(fact)
    answer(post(client, npy(np.stack(normals[:8])), site="synthetic-b"))
    expect(view.get_by_label("Shadow").get_by_role("row", name="synthetic-b")).to_contain_text(
        "100%"
    )


def test_a_key_sees_only_what_its_role_allows(locked):
    enter_key(locked, "m")
    expect(locked.get_by_role("navigation").get_by_role("link")).to_have_text(["Drift", "Model"])
    expect(locked.locator("#drift-view")).to_be_visible()
    expect(visit(locked, "Model")).to_contain_text("Shadow: revision")
    expect(locked.get_by_role("button", name="Switch to it")).to_have_count(0)
    expect(locked.locator("#outage")).to_be_hidden()


def test_a_switch_shows_the_candidates_check_and_is_rolled_back(page, client):
    first, dialog = answer(client.get("/v1/model"))["revision"], page.get_by_role("dialog")
    expect(visit(page, "Model").locator("#shadow")).to_contain_text(AT_CHANCE.message)
    page.get_by_role("button", name="Switch to it").click()
    expect(dialog).to_contain_text(AT_CHANCE.message)
    dialog.get_by_role("button", name="Switch", exact=True).click()
    dialog.get_by_role("button", name="Switch anyway").click()
    expect(page.locator("#serving")).not_to_contain_text(first)
    expect(visit(page, "Drift")).to_contain_text("The model has been changed.")
    visit(page, "Model").get_by_role("button", name="Roll back").click()
    dialog.get_by_role("button", name="Roll back").click()
    expect(page.locator("#serving")).to_contain_text(first)


def test_an_outage_is_said_and_recovered_from(page):
    page.context.set_offline(True)
    expect(page.locator("#outage")).to_contain_text("The server did not answer")
    page.context.set_offline(False)
    expect(page.locator("#outage")).to_be_hidden()


def test_every_view_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 640})
    for name in ("Drift", "Jobs", "Model", "Score", "Review", "Worklist"):
        expect(visit(page, name)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
