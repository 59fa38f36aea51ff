import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from pcir.bundle import NEIGHBOURS, open_bundle, write_bundle
from pcir.bundle.metadata import Check
from pcir.bundle.neighbours import pack_neighbours
from pcir.data import open_data
from tests.serving.calls import PATIENCE, in_thread
from tests.serving.console.steps import HOSTILE, KEY, enter_key
from tests.serving.lab import with_verdicts
from tests.toy import AT_CHANCE, SIDE, write_toy_bundle

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    (root := tmp_path_factory.mktemp("console") / "root").mkdir()
    return root


@pytest.fixture(scope="module")
def client(toy_bundle, scorer, synthetic_manifest, root):
    """Of a server with keys, whose model failed its check and knows a hostile site name."""
    toy = open_bundle(with_verdicts(toy_bundle, root.parent / "verdicts"))
    check = Check(verdict="fails_baseline", message=HOSTILE)
    metadata = toy.metadata.model_copy(update={"check": check, "options": {HOSTILE: HOSTILE}})
    sites = {**toy.calibration.sites, HOSTILE: toy.calibration.sites["synthetic-a"]}
    kept = [row for row in open_data(synthetic_manifest) if not row.label][::50]
    packed = pack_neighbours(kept, SIDE, lambda pixels: scorer.runtime.run(pixels).embedding)
    contents, folder = toy.contents() | {NEIGHBOURS: packed}, root.parent / "bundle"
    write_bundle(folder, metadata, replace(toy.calibration, sites=sites), contents)
    shadow = write_toy_bundle(root.parent / "shadow", synthetic_manifest, check=AT_CHANCE)
    keys = f"{KEY} name=root,r role=review name=ann,m role=monitor"
    settings = {"job_roots": (root,), "shadow": str(shadow), "shadow_share": 1, "max_jobs": 3}
    with in_thread(folder, api_keys=keys, **settings) as (_, client):
        client.headers["Authorization"] = f"Bearer {KEY}"
        yield client


@pytest.fixture(scope="module")  # A process can run only one Playwright at a time.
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
    with browser.new_context(viewport={"width": 1366, "height": 700}) as context:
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
    expect(locked.locator("#serving")).not_to_be_empty()
    return locked
