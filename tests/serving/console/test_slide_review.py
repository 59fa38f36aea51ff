"""The worklist, the slide view and the review of a sample, in Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from pcir.slides import open_patches
from tests.models.slides.pyramids import tissue, write_pyramid
from tests.serving.calls import answer, ended, submit
from tests.serving.console.steps import HOSTILE, pixels_of, saved, upload, visit
from tests.toy import SIDE

pytestmark = pytest.mark.system

SITE = "synthetic-b"
SIZE = (2400, 1200)
LESION = tissue(6, 8, anomalous=((1, 1), (1, 2), (2, 1), (2, 2)))


@pytest.fixture(scope="module")
def job(client, root):
    write_pyramid(root / "lesion.tiff", SIZE, {(1440, 480): LESION})
    write_pyramid(root / "plain.tiff", (400, 300), {(96, 48): tissue(4, 6, seed=1)})
    (root / "torn.svs").write_bytes(b"II*\0")
    quoted = HOSTILE.replace('"', '""')
    rows = f'plain.tiff,A-1\nlesion.tiff,"{quoted}"\ntorn.svs,B-1\n'
    (root / "slides.csv").write_text(f"path,slide\n{rows}")
    return ended(client, submit(client, path="slides.csv", site=SITE))["id"]


def go(page, address):
    page.evaluate("address => location.hash = address", address)


def settled(page):
    """The viewer's pixels, once all that it asked for has arrived."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    expect(page.locator("#viewer")).to_have_attribute("aria-busy", "false")
    return pixels_of(page.locator("#viewer-canvas")).astype(int)


def microns_a_pixel(page):
    length, unit = page.locator("#scale-text").inner_text().split()
    microns = float(length) * {"mm": 1000, "µm": 1}[unit]
    return microns / page.locator("#scale-line").bounding_box()["width"]


def heat_in(pixels):
    """Heat is the only colour with much less blue than red."""
    return pixels[..., 0] - pixels[..., 2] > 90


def test_the_worklist_sorts_filters_and_opens_slides(page, job):
    go(page, f"worklist/{job}")
    names = page.get_by_label("Slides", exact=True).get_by_role("link")
    expect(names).to_have_text([HOSTILE, "A-1", "B-1"])
    expect(page.get_by_role("row", name="torn.svs").locator(".badge")).to_have_text("failed")
    page.get_by_role("button", name="Slide score").click()
    expect(names).to_have_text(["A-1", HOSTILE, "B-1"])
    page.get_by_label("Find").fill("lesion.t")
    expect(names).to_have_text([HOSTILE])
    page.get_by_label("Find").fill("")
    names.first.click()
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#slide-title")).to_contain_text(HOSTILE)
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#slide-warnings")).to_contain_text("Quality: failed")


def test_an_unusable_slide_is_not_ranked_by_its_flags(page, client, root, job):
    noisy = np.random.default_rng(0).normal(LESION, 25).clip(0, 255).astype(np.uint8)
    write_pyramid(root / "mixed/a.tiff", (400, 400), {(0, 0): noisy})
    write_pyramid(root / "mixed/b.tiff", (400, 400), {(0, 0): LESION})
    mixed = ended(client, submit(client, path="mixed", site="synthetic-a"))["id"]
    sound, spoilt = answer(client.get(f"/v1/jobs/{mixed}/slides"))["slides"]
    assert spoilt["quality"] == "unusable"
    assert spoilt["flagged_share"] > sound["flagged_share"]
    go(page, f"worklist/{mixed}")
    names = page.get_by_label("Slides", exact=True).get_by_role("link")
    expect(names).to_have_count(2)
    page.get_by_role("button", name="Flagged").click()
    expect(names).to_have_text(["b.tiff", "a.tiff"])
    answer(client.delete(f"/v1/jobs/{mixed}?purge=true"))
    client.delete("/v1/drift/synthetic-a").raise_for_status()


def test_a_jobs_slide_is_found_in_drift_by_its_id(page, job):
    go(page, f"drift/{SITE}")
    expect(page.get_by_role("heading", name=f"{SITE} over time")).to_be_visible()
    page.get_by_label("Slide id").fill("A-1")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Found").get_by_role("row", name="A-1")).to_contain_text("24")


def test_a_slide_is_panned_and_zoomed_with_its_heat_in_place(page, job):
    go(page, f"slide/{job}/0")
    expect(page.locator("#slide-legend")).to_contain_text("cut-off")
    whole, scale = settled(page), microns_a_pixel(page)
    height, width, _ = whole.shape
    assert scale == pytest.approx(max(SIZE[0] / width, SIZE[1] / height) / 0.96, rel=0.01)
    x, y = width / 2 + (1440 + 72 - SIZE[0] / 2) / scale, height / 2 + (480 + 72 - 600) / scale
    assert heat_in(whole)[round(y), round(x)]
    expect(page.locator("#slide-legend")).to_be_in_viewport()
    expect(page.get_by_role("button", name="Region 1,")).to_be_in_viewport()
    expect(page.locator("#slide-title")).to_have_text(HOSTILE)
    page.keyboard.press("h")
    assert not heat_in(settled(page)).any()
    page.keyboard.press("h")

    box = page.locator("#viewer-canvas").bounding_box()
    page.mouse.move(box["x"] + x, box["y"] + y)
    page.mouse.wheel(0, -240)
    expect(page.locator("#minimap")).to_be_visible()
    assert microns_a_pixel(page) == pytest.approx(scale / 2, rel=0.01)
    before = np.argwhere(heat_in(settled(page))).mean(axis=0)
    page.mouse.down()
    page.mouse.move(box["x"] + x - 100, box["y"] + y + 20, steps=2)
    page.mouse.up()
    assert np.argwhere(heat_in(settled(page))).mean(axis=0) - before == pytest.approx(
        [20, -100], abs=2
    )
    page.mouse.click(box["x"] + x - 100, box["y"] + y + 20)
    expect(page.locator("#slide-tile .badge")).to_have_text("flagged")
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_top_tile_is_a_click_away_and_its_label_names_it(page, client, job, tmp_path):
    top = answer(client.get(f"/v1/jobs/{job}/slides/0"))["top_tiles"][0]
    x, y = top["x"] - 1440, top["y"] - 480
    tile = LESION[y : y + SIDE, x : x + SIDE]
    go(page, f"slide/{job}/0")
    page.get_by_role("button", name="Tile 1, flagged").click()
    view, half = settled(page), round(20 / microns_a_pixel(page))
    row, column = view.shape[0] // 2, view.shape[1] // 2
    shown = view[row - half : row + half, column - half : column + half]
    assert shown.mean(axis=(0, 1)) == pytest.approx(tile[4:-4, 4:-4].mean(axis=(0, 1)), abs=4)

    page.get_by_role("button", name="Lesion", exact=True).click()
    expect(page.locator("#top-tiles .labelled")).to_have_count(1)
    page.reload()
    expect(page.locator("#top-tiles .labelled")).to_have_count(1)
    manifest = client.get(f"/v1/feedback?site={SITE}&sampling=selected&format=csv").content
    (tmp_path / "labels.csv").write_bytes(manifest)
    [labelled] = open_patches(tmp_path / "labels.csv", mpp=1.0, tile_size=SIDE)
    assert labelled.label
    assert np.array_equal(labelled.image.read(), tile)
    expect(visit(page, "Review")).to_contain_text("* Biased.")


def test_a_random_sample_is_labelled_blind_and_measures_the_rate(page, job):
    view = visit(page, "Review")
    view.get_by_label("Draw from").select_option(SITE)
    view.get_by_role("button", name="Draw a sample").click()
    cards = view.locator("#sample li")
    expect(cards).to_have_count(24)
    expect(cards.locator(".badge")).to_have_count(0)
    for number in range(3):
        cards.nth(number).get_by_role("button", name="No lesion").click()
    expect(cards.locator(".badge")).to_have_count(3)
    expect(view.get_by_role("row", name="at random")).to_contain_text(re.compile(r"5%.* of 3"))
    rows = saved(page, view.get_by_role("button", name="Save labels"))
    assert [row["label"] for row in rows if row["sampling"] == "random"] == ["0"] * 3


def test_an_uploaded_slide_is_shown_without_its_deleted_pixels(page, root, job):
    visit(page, "Jobs")
    scan = upload("Case 7.tiff", (root / "lesion.tiff").read_bytes())
    page.get_by_label("zip or tar").set_input_files(scan)
    page.get_by_label("Site for the job").fill(SITE)
    page.get_by_role("button", name="Start job").click()
    card = page.get_by_role("listitem").filter(has_text="Case 7.tiff")
    card.get_by_role("link", name="Open its worklist").click()
    page.get_by_role("link", name="Case 7.tiff").click()
    expect(page.locator("#slide-warnings")).to_contain_text("The uploaded slide has been deleted")
    assert heat_in(settled(page)).any()
    page.get_by_role("button", name="Tile 1, flagged").click()
    expect(page.locator("#slide-tile")).to_contain_text("score")
