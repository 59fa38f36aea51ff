"""The worklist, the slide view and the review of a sample, in Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from pcir.data import UNDECLARED
from pcir.slides import open_patches
from tests.models.slides.pyramids import tissue, write_pyramid
from tests.serving.calls import answer, drift, ended, submit
from tests.serving.console.steps import HOSTILE, drop, enter_key, pixels_of, saved, upload, visit
from tests.serving.lab import SITE, review, scan, worklist
from tests.toy import SIDE

pytestmark = pytest.mark.system

SIZE = (2400, 1200)
LESION = tissue(6, 8, anomalous=((1, 1), (1, 2), (2, 1), (2, 2)))


@pytest.fixture(scope="module")
def rows(client, root):
    write_pyramid(root / "lesion.tiff", SIZE, {(1440, 480): LESION})
    write_pyramid(root / "plain.tiff", (400, 300), {(96, 48): tissue(4, 6, seed=1)})
    (root / "torn.svs").write_bytes(b"II*\0")
    quoted = HOSTILE.replace('"', '""')
    rows = f'plain.tiff,A-1\nlesion.tiff,"{quoted}"\ntorn.svs,B-1\n'
    (root / "slides.csv").write_text(f"path,slide\n{rows}")
    ended(client, submit(client, path="slides.csv", site=SITE))
    return worklist(client)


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


def test_the_console_opens_on_the_worklist_which_is_filtered_and_stepped_through(page, rows):
    names = page.get_by_label("Slides", exact=True).get_by_role("link")
    expect(names).to_contain_text([HOSTILE, "A-1", "B-1"])
    expect(page.locator("#worklist .badge:not(.warn)")).to_have_text(
        ["flagged", "not flagged", "failed"]
    )
    expect(page.locator("#backlog")).to_contain_text("3 slides to review1 flagged · 1 that the")
    page.keyboard.press("/")
    page.keyboard.type("lesion.t")
    expect(names).to_have_count(1)
    page.get_by_label("Find").fill("")
    expect(names).to_have_count(3)
    page.get_by_label("Find").blur()
    for key in ("j", "j", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#slide-title")).to_contain_text("A-1")
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#slide-warnings")).to_contain_text("Scan: failed")
    expect(page.get_by_role("button", name="Can't tell")).to_be_visible()


def test_a_reviewer_works_down_by_keyboard_and_carries_on_next_day(locked, client, root, rows):
    for number in range(4):
        scan(root / f"day/S{number}/HE.tif", 10 + number)
    ended(client, submit(client, path="day", site="day", layout="_"))
    order = [row["path"].split("/")[-2] for row in worklist(client, site="day")]
    page, title = locked, locked.locator("#slide-title")

    def press(key, then):
        page.keyboard.press(key)
        expect(title).to_have_text(f"{order[then]} · HE.tif")

    enter_key(page, "r")
    page.get_by_label("From site").select_option("day")
    page.get_by_role("button", name="Continue reviewing").focus()
    expect(page.locator("#backlog")).to_contain_text("4 slides")
    press("Enter", 0)
    press("a", 1)
    press("z", 0)
    page.keyboard.press("c")
    page.keyboard.type("an unusual node")  # None of these letters is a shortcut here.
    page.keyboard.press("Enter")
    press("n", 1)
    press("k", 0)
    press("j", 1)
    page.reload()
    expect(title).to_contain_text(order[1])
    expect(page.locator("#slide-remaining")).to_have_text("3 left to review")
    press("j", 2)

    page = page.context.new_page()
    page.goto(str(client.base_url))
    enter_key(page, "r")
    title = page.locator("#slide-title")
    expect(page.get_by_role("button", name="Continue reviewing")).to_be_visible()
    press("Enter", 2)
    press("u", 3)
    press("a", 1)  # The one that was passed over.
    page.keyboard.press("n")
    expect(page.locator("#backlog")).to_contain_text("0 slides to review")
    page.get_by_role("link", name="Reviewed").click()
    diagnoses = page.locator("#worklist .diagnosis")
    expect(diagnoses).to_have_text(["Normal", "Normal", "Can't tell", "Anomalous"])
    expect(page.get_by_role("row", name=order[0])).to_contain_text(re.compile("ann, .*an unusual"))
    assert "HE.tif" not in str(page.context.storage_state())


def test_no_reviewer_overrules_another_unawares_or_is_stuck_at_lost_results(page, client, root):
    for number in range(2):
        scan(root / f"pair/{number}.tif", 50 + number)
    ended(client, submit(client, path="pair", site="pair"))
    first, second = worklist(client, site="pair")
    page.route(f"**/{second['id']}/files/*", lambda route: route.fulfill(status=404))
    go(page, f"slide/{first['id']}?site=pair")
    expect(page.locator("#top-tiles")).to_be_visible()
    review(client, first, "anomalous", "seen by another")
    page.keyboard.press("n")
    expect(page.get_by_role("dialog")).to_contain_text("Meanwhile this was diagnosed as Anomalous")
    page.keyboard.press("Enter")  # Cancel has the focus.
    expect(page.get_by_label("Note")).to_have_value("seen by another")
    page.keyboard.press("j")
    expect(page.get_by_role("alert")).to_contain_text("findings cannot be shown")
    expect(page.locator("#slide-title")).to_contain_text(second["path"][-5:])
    page.keyboard.press("n")
    expect(page.locator("#backlog")).to_contain_text("0 slides")
    diagnoses = [row["review"]["diagnosis"] for row in worklist(client, site="pair")]
    assert diagnoses == ["anomalous", "normal"]


def test_an_unusable_slide_casts_no_doubt_on_its_neighbours(page, client, root):
    noisy = np.random.default_rng(0).normal(LESION, 25).clip(0, 255).astype(np.uint8)
    write_pyramid(root / "mixed/a.tiff", (400, 400), {(0, 0): noisy})
    for number in range(2):
        scan(root / f"mixed/b{number}.tiff", 20 + number)
    job = ended(client, submit(client, path="mixed", site="synthetic-b"))["id"]
    assert drift(client, "synthetic-b")["bad_slides"]
    go(page, f"worklist?job={job}")
    last = page.get_by_label("Slides", exact=True).get_by_role("row").nth(3)
    expect(last).to_contain_text(re.compile("a.tiff.*unusable–––"))
    expect(page.locator("#worklist-warnings")).to_be_empty()


def test_a_jobs_slide_is_found_in_drift_by_its_id(page, rows):
    go(page, f"drift/{SITE}")
    expect(page.get_by_role("heading", name=f"{SITE} over time")).to_be_visible()
    page.get_by_label("Slide id").fill("A-1")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Found").get_by_role("row", name="A-1")).to_contain_text("24")


def test_a_slide_is_panned_and_zoomed_with_its_heat_in_place(page, rows):
    go(page, f"slide/{rows[0]['id']}")
    expect(page.locator("#slide-legend")).to_contain_text("cut-off")
    whole, scale = settled(page), microns_a_pixel(page)
    height, width, _ = whole.shape
    assert scale == pytest.approx(max(SIZE[0] / width, SIZE[1] / height) / 0.96, rel=0.01)
    x, y = width / 2 + (1440 + 72 - SIZE[0] / 2) / scale, height / 2 + (480 + 72 - 600) / scale
    assert heat_in(whole)[round(y), round(x)]
    expect(page.locator("#slide-legend")).to_be_in_viewport()
    expect(page.get_by_role("button", name="Region 1,")).to_be_in_viewport()
    expect(page.locator("#slide-title")).to_contain_text(HOSTILE)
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


def test_a_top_tile_is_a_key_away_and_its_label_names_it(page, client, rows, tmp_path):
    top = answer(client.get(f"/v1/worklist/{rows[0]['id']}"))["top_tiles"][0]
    x, y = top["x"] - 1440, top["y"] - 480
    tile = LESION[y : y + SIDE, x : x + SIDE]
    go(page, f"slide/{rows[0]['id']}")
    expect(page.locator("#top-tiles")).to_be_visible()
    page.keyboard.press("t")
    view, half = settled(page), round(20 / microns_a_pixel(page))
    row, column = view.shape[0] // 2, view.shape[1] // 2
    shown = view[row - half : row + half, column - half : column + half]
    assert shown.mean(axis=(0, 1)) == pytest.approx(tile[4:-4, 4:-4].mean(axis=(0, 1)), abs=4)

    page.locator("#slide-findings").evaluate("element => element.scrollTop = 1e6")
    expect(page.get_by_role("button", name="Lesion", exact=True)).to_be_in_viewport()
    page.keyboard.press("l")
    expect(page.locator("#top-tiles .labelled")).to_have_count(1)
    page.reload()
    expect(page.locator("#top-tiles .labelled")).to_have_count(1)
    manifest = client.get(f"/v1/feedback?site={SITE}&sampling=selected&format=csv").content
    (tmp_path / "labels.csv").write_bytes(manifest)
    [labelled] = open_patches(tmp_path / "labels.csv", UNDECLARED, mpp=1.0, tile_size=SIDE)
    assert labelled.label
    assert np.array_equal(labelled.image.read(), tile)
    expect(visit(page, "Review")).to_contain_text("* Biased.")


def test_a_random_sample_stays_blind_and_is_kept_until_it_is_finished(page, rows):
    view = visit(page, "Review")
    view.get_by_label("Draw from").select_option(SITE)
    view.get_by_role("button", name="Draw 24 tiles").click()
    buttons, verdicts = view.get_by_role("button", name="No lesion"), view.locator(".badge:visible")
    for number in range(24):
        if number == 3:
            page.reload()
            expect(view).to_contain_text("3 of 24 labelled")
            expect(verdicts).to_have_count(0)
        buttons.nth(number).click()
        expect(view).to_contain_text(f"{number + 1} of 24 labelled")
    expect(verdicts).to_have_count(24)
    expect(view.get_by_role("row", name="at random")).to_contain_text(re.compile(r"5%.* of 24"))
    view.get_by_role("button", name="Lesion", exact=True).first.click()  # Having seen the verdict.
    expect(view.get_by_role("row", name="at random")).to_contain_text("23 patches")
    fair = saved(page, view.get_by_role("button", name="Save only the unbiased"))
    assert [row["label"] for row in fair if "#xywh" in row["path"]] == ["0"] * 23

    view.get_by_role("button", name="Draw 20 slides").click()
    expect(page.get_by_label("Slides", exact=True).get_by_role("link")).to_have_count(2)


def test_more_slides_than_the_queue_holds_all_arrive_once(page, client, tmp_path):
    for number in range(8):
        scan(tmp_path / f"drop/{number}/HE.tif", 30 + number)
    (tmp_path / "drop/0/notes.txt").touch()
    visit(page, "Jobs")
    for _ in range(2):
        drop(page, tmp_path / "drop")
        expect(page.locator("#upload-status")).to_have_text(
            "8 files chosen. 1 other file passed over."
        )
        page.get_by_label("Site for the job").fill("dropped")
        page.get_by_role("button", name="Start job").click()
        expect(page.locator("#upload-status")).to_have_text("8 of 8 files sent.")
        expect(page.get_by_label("Site for the job")).to_have_value("")
    ended(client, answer(client.get("/v1/jobs"))["jobs"][0]["id"])
    paths = sorted(row["path"] for row in worklist(client, site="dropped"))
    assert paths == [f"drop/{number}/HE.tif" for number in range(8)]


def test_an_uploaded_slide_is_shown_without_its_deleted_pixels(page, root):
    visit(page, "Jobs")
    file = upload("Case 7.tiff", (root / "lesion.tiff").read_bytes())
    page.get_by_label("zip or tar").set_input_files(file)
    page.get_by_label("Site for the job").fill(SITE)
    page.get_by_role("button", name="Start job").click()
    card = page.get_by_role("listitem").filter(has_text="Case 7.tiff")
    card.get_by_role("link", name="Show its slides").click()
    page.get_by_role("link", name="Case 7.tiff").click()
    expect(page.locator("#slide-warnings")).to_contain_text("The uploaded slide has been deleted")
    assert heat_in(settled(page)).any()
    page.get_by_role("button", name="Tile 1, flagged").click()
    expect(page.locator("#slide-tile")).to_contain_text("score")
