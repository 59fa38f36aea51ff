"""The console, in Chromium."""

import csv
import io
import re
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from pcir.bundle import open_bundle, write_bundle
from pcir.bundle.metadata import Check
from pcir.imaging.stain import restain
from pcir.imaging.synthetic import synthetic_patch
from tests.serving.calls import PATIENCE, answer, drift, encode, npy, post, serving
from tests.toy import SIDE

pytestmark = pytest.mark.system

KEY = "a key"
HOSTILE = "\"'><img src=x onerror=alert(1)><b id=injected>&amp;?#%"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
HOTTEST = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let [most, place] = [0, null];
    for (let i = 0; i < data.length; i += 4) {
        if (data[i + 1] - data[i + 2] > most) [most, place] = [data[i + 1] - data[i + 2], i / 4];
    }
    const part = (pixels) => pixels / canvas.width;
    return most > 60 ? [part(Math.floor(place / canvas.width)), part(place % canvas.width)] : null;
}"""


@pytest.fixture(scope="module")
def client(toy_bundle, tmp_path_factory):
    """Of a server with a key, whose model failed its check and knows a site with a hostile name."""
    toy = open_bundle(toy_bundle)
    check = Check(verdict="fails_baseline", message=HOSTILE)
    metadata = toy.metadata.model_copy(update={"check": check, "options": {HOSTILE: HOSTILE}})
    sites = {**toy.calibration.sites, HOSTILE: toy.calibration.sites["synthetic-a"]}
    folder = tmp_path_factory.mktemp("console") / "bundle"
    write_bundle(folder, metadata, replace(toy.calibration, sites=sites), toy.contents())
    with serving(folder, env={"PCIR_API_KEYS": KEY}) as (_, client):
        client.headers["Authorization"] = f"Bearer {KEY}"
        yield client


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def locked(browser, client):
    """A new tab. No test may cause a script error, a breach of the policy or an outside request."""
    home, asked, faults = str(client.base_url.join("/")), [], []
    with browser.new_context() as context:
        context.set_default_timeout(1000 * PATIENCE)
        context.on("request", lambda request: asked.append(request.url))
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: faults.append(message.text))
        page.goto(home)
        yield page
        assert page.locator("#injected, main img").count() == 0
    assert [fault for fault in faults if not fault.startswith("Failed to load resource")] == []
    assert [url for url in asked if not url.removeprefix("blob:").startswith(home)] == []
    assert [url for url in asked if KEY in url] == []


@pytest.fixture
def page(locked):
    enter_key(locked, KEY)
    expect(locked.get_by_role("heading", name="Score patches")).to_be_visible()
    return locked


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def visit(page, view):
    page.get_by_role("link", name=view).click()
    return page.locator(f"#{view.lower()}-view")


def upload(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def start_job(page, files, site=""):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    page.get_by_label("Zip or tar").set_input_files(upload("patches.zip", content.getvalue()))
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


def test_the_key_is_asked_for_and_kept_for_the_tab_only(locked):
    enter_key(locked, "wrong")
    expect(locked.get_by_text("The server refused that key.")).to_be_visible()
    enter_key(locked, KEY)
    expect(locked.locator("#serving")).to_contain_text("toy")
    locked.reload()
    expect(locked.locator("#serving")).to_contain_text("toy")
    assert locked.context.storage_state() == {"cookies": [], "origins": []}

    other = locked.context.new_page()
    other.goto(locked.url)
    expect(other.get_by_label("API key")).to_be_visible()

    locked.get_by_role("button", name="Forget key").click()
    expect(locked.get_by_label("API key")).to_be_visible()
    expect(locked.locator("#serving")).to_be_empty()


def test_patches_show_their_scores_and_heat_where_the_anomaly_is(page, scorer, normals):
    calm = min(
        normals[:16], key=lambda patch: np.max(scorer.score([patch], heatmap=True)[0].heatmap)
    )
    odd = calm.copy()
    odd[:16, 32:] = np.random.default_rng(0).integers(0, 2, (16, 16, 1)) * 255  # At the top right.
    page.get_by_label("Site", exact=True).fill(HOSTILE)
    page.get_by_label("Drop patches").set_input_files(
        [
            upload("broken.png", encode(calm)[:100]),
            upload("glass.tif", encode(np.full_like(calm, 255), "TIFF")),
            upload("calm.png", encode(calm)),
            upload(HOSTILE, encode(odd)),
        ]
    )
    expect(page.get_by_role("status")).to_contain_text(
        f"1 of 2 tissue patches flagged at {HOSTILE}"
    )
    cards = page.locator("#results li")
    expect(cards.locator("bdi")).to_have_text([HOSTILE, "calm.png", "broken.png", "glass.tif"])
    expect(cards.locator(".badge")).to_have_text(["anomalous", "normal", "rejected", "background"])
    expect(cards.nth(2)).to_contain_text("truncated")
    expect(cards.nth(3)).to_contain_text("This browser cannot show the image.")
    shown = float(re.search(r"score (\S+)", cards.first.inner_text())[1])
    assert shown == pytest.approx(scorer.score([odd])[0].score, rel=0.005)

    hot, cold = (heat.evaluate(HOTTEST) for heat in page.get_by_label("Its heat map").all())
    assert hot[0] < 1 / 3 < 2 / 3 < hot[1]
    assert cold is None


def test_a_dropped_patch_of_an_unknown_site_is_scored_with_a_warning(page):
    patch = encode(synthetic_patch(np.random.default_rng(0), side=2 * SIDE))
    transfer = page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([Uint8Array.from(bytes)], "dropped.png"));
            return transfer;
        }""",
        list(patch),
    )
    page.get_by_label("Site", exact=True).fill("constructor")  # Which every object seems to have.
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})
    expect(page.get_by_role("status")).to_contain_text("This site is not calibrated")
    expect(page.locator("#results")).to_contain_text("resized from 96×96")
    expect(page.locator("#heat-legend")).to_have_text(re.compile(r"these patches.*threshold \d"))


def test_drift_is_followed_as_it_happens(page, client, normals):
    patches = np.random.default_rng(0).permutation(normals * 2)[:256]
    answer(post(client, npy(patches), site="synthetic-a"))
    answer(post(client, npy(patches[:1]), site=HOSTILE))
    assert drift(client, "synthetic-a")["state"] == "stable"
    view = visit(page, "Drift")
    row = view.get_by_role("row").filter(has_text="synthetic-a")
    expect(row).to_contain_text("stable")
    row.get_by_role("button").press("Enter")

    shifted = np.stack([restain(patch, 0.6, 1.4) for patch in patches])
    answer(post(client, npy(shifted), site="synthetic-a"))
    expect(row.locator(".badge")).to_have_text("drift")
    expect(row.get_by_role("button")).to_be_focused()
    expect(view).to_contain_text("Stain, scanner or focus has changed")
    chart = view.get_by_role("img", name="Acquisition was last")
    value, level = (
        [float(point.split(",")[1]) for point in line.get_attribute("points").split()]
        for line in (chart.locator(".value"), chart.locator(".level"))
    )
    assert (value[0] > level[0], value[-1] > level[-1]) == (True, False)  # y runs downward.

    view.get_by_role("button", name=HOSTILE).click()
    expect(view.get_by_role("heading", level=3)).to_have_text(f"{HOSTILE} over time")
    expect(view.get_by_role("img")).to_have_count(3)


def test_a_job_is_uploaded_summed_up_and_downloaded(page, normals):
    visit(page, "Jobs")
    _, card = start_job(page, {f"{n}.png": encode(normals[n]) for n in range(5)}, HOSTILE)
    expect(card).to_contain_text("5 of 5 patches")
    expect(card.get_by_role("rowheader")).to_have_text(HOSTILE)
    with page.expect_download() as download:
        card.get_by_role("button", name="Download").click()
    with download.value.path().open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["ok"] * 5


def test_a_job_shows_its_progress_and_is_cancelled(page, client, normals):
    visit(page, "Jobs")
    large = encode(np.tile(normals[0], (5, 5, 1)))
    job, card = start_job(page, {"a.png": large, "manifest.csv": "path\n" + "a.png\n" * 50_000})
    expect(card.get_by_role("progressbar")).to_have_attribute("max", "50000")
    card.get_by_role("button", name="Cancel").click()
    expect(card.locator(".badge")).to_have_text("cancelled")
    assert answer(client.get(f"/v1/jobs/{job}"))["state"] == "cancelled"


def test_bad_archives_say_why(page):
    view = visit(page, "Jobs")
    _, card = start_job(page, {"../<b id=injected>.png": b""})
    expect(card).to_contain_text("<b id=injected>.png' leads out of the archive")
    page.get_by_label("Zip or tar").set_input_files(upload("notes.txt", b"no archive"))
    page.get_by_role("button", name="Start job").click()
    expect(view.get_by_role("alert")).to_contain_text("zip")


def test_a_failed_check_is_on_the_card_and_every_view(page, scorer):
    expect(page.get_by_text("This model failed its check.")).to_be_visible()
    view = visit(page, "Model")
    expect(page.locator("#verdict")).to_have_text(f"Failed its check. {HOSTILE}")
    expect(view).to_contain_text(scorer.bundle.model)
    expect(view.get_by_role("rowheader", name=HOSTILE)).to_be_visible()


def test_an_outage_is_said_and_recovered_from(page):
    page.context.set_offline(True)
    expect(page.locator("#outage")).to_contain_text("The server did not answer")
    page.context.set_offline(False)
    expect(page.locator("#outage")).to_be_hidden()


def test_every_view_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 640})
    for name in ("Drift", "Jobs", "Model", "Score"):
        expect(visit(page, name)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
