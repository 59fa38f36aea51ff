import dataclasses
import pickle
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pcir.imaging.decode import resize
from tests.serving.calls import answer, encode, metric, npy, post, post_form, problem


def scores(response):
    return [result["score"] for result in answer(response)["results"]]


@pytest.mark.parametrize("side", [48, 31, 224])
def test_rest_agrees_with_the_library(client, scorer, normals, side):
    patches = [resize(patch, side) for patch in normals[:5]]
    expected = scorer.score(patches, "Synthetic-B", slide="007")
    tolerance = float(np.std(scorer.bundle.calibration.pooled.scores)) / 1000
    query = {"site": "Synthetic-B", "slide": "007"}
    answers = [
        answer(post(client, npy(np.stack(patches)), **query)),
        answer(post(client, npy(np.asfortranarray(patches)), **query)),
        answer(post_form(client, map(encode, patches), **query)),
    ]
    singly = [answer(post(client, encode(patch), **query))["results"][0] for patch in patches]
    assert {body["model"] for body in answers} == {scorer.bundle.model}
    for results in [singly, *(body["results"] for body in answers)]:
        for result, twin in zip(results, expected, strict=True):
            assert result["score"] == pytest.approx(twin.score, abs=tolerance)
            same = dataclasses.replace(twin, name=result["name"], score=result["score"])
            assert result == dataclasses.asdict(same)


def test_a_patch_scores_the_same_wherever_it_stands(client, normals):
    [alone] = scores(post(client, npy(normals[0])))
    among = scores(post(client, npy(np.stack([normals[0], *normals[1:40], normals[0]]))))
    assert [among[0], among[-1]] == pytest.approx([alone, alone], rel=1e-5)


@pytest.mark.parametrize(
    "content_type",
    [None, "image/jpeg", "application/x-www-form-urlencoded", "multipart/form-data", "text/plain"],
)
def test_a_raw_body_is_sniffed(client, normals, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    assert scores(post(client, encode(normals[0]), headers)) == pytest.approx(
        scores(post(client, npy(normals[0]), headers))
    )


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP", "BMP"])
def test_every_format_is_scored(client, scorer, normals, kind):
    image = encode(normals[0], kind)
    assert scores(post(client, image)) == pytest.approx([scorer.score([image])[0].score])


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize(("option", "name"), [("--data-binary", "0"), ("-F", "é 1.png")])
def test_curl(client, normals, tmp_path, option, name):
    (tmp_path / "é 1.png").write_bytes(encode(normals[0]))
    body = "images=@é 1.png" if option == "-F" else "@é 1.png"
    command = ["curl", "-sf", "--noproxy", "*", option, body, f"{client.base_url}/v1/score"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert f'"name":"{name}","site":"default","slide":null,"status":"ok"' in output


def test_a_form_loses_no_file_to_its_name_or_to_where_the_body_is_cut(client, normals):
    image, names = encode(normals[0]), [b"", b'; filename="\xe9.png"', '; filename="à;1"'.encode()]
    part = b'--b\r\ncontent-disposition: form-data; name="images"%b\r\n\r\n%b\r\n'
    body = b"".join(part % (name, image) for name in names) + b"--b--\r\n"
    pieces = (body[at : at + 7] for at in range(0, len(body), 7))
    results = answer(post(client, pieces, FORM))["results"]
    assert [result["name"] for result in results] == ["0", "\ufffd.png", "à;1"]
    assert {result["status"] for result in results} == {"ok"}
    for end in (-3, -9, -len(image) // 2):
        assert "end of multipart" in problem(post(client, body[:end], FORM), 400, "malformed_body")


def test_heat_maps_come_on_request(client, scorer, normals):
    [result] = answer(post(client, encode(normals[0]), heatmap="true"))["results"]
    assert np.allclose(result["heatmap"], scorer.score(normals[:1], heatmap=True)[0].heatmap)
    [result] = answer(post(client, encode(normals[0]), site="", slide="", heatmap=""))["results"]
    assert (result["site"], result["slide"], result["heatmap"]) == ("default", None, None)


def test_in_a_form_a_bad_image_is_a_result(client, normals):
    good, glass = encode(normals[0]), encode(np.full((48, 48, 3), 255, np.uint8))
    body = answer(post_form(client, [good, good[:200], b"", glass, good], site="mixed"))
    assert [(result["name"], result["status"]) for result in body["results"]] == [
        ("0.png", "ok"),
        ("1.png", "rejected"),
        ("2.png", "rejected"),
        ("3.png", "background"),
        ("4.png", "ok"),
    ]
    assert "truncated" in body["results"][1]["message"]
    assert body["drift"]["patches"] == 2
    assert metric(client, "pcir_patches_total", site="mixed", status="rejected") == 2


def test_a_url_in_a_form_is_not_fetched(client):
    form = [("images", (None, f"{client.base_url}/"))]
    before = metric(client, "pcir_requests_total", route="/")
    [result] = answer(client.post("/v1/score", files=form))["results"]
    assert (result["name"], result["status"]) == ("0", "rejected")
    assert metric(client, "pcir_requests_total", route="/") == before


def test_one_truncated_png_among_seven_good_calls(client, normals):
    bodies = [encode(patch) for patch in normals[:8]]
    bodies[3] = bodies[3][:500]
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda body: post(client, body), bodies))
    assert "truncated" in problem(responses.pop(3), 422, "unreadable_image")
    assert [response.status_code for response in responses] == [200] * 7


def test_sixteen_clients_share_batches_and_get_their_own_scores(client, scorer, normals):
    def batches():
        limits = ["1.0", str(float(scorer.runtime.max_batch)), "+Inf"]
        return np.array([metric(client, "pcir_batch_size_bucket", le=le) for le in limits])

    # Patches that take a while to decode keep the server busier than these clients.
    images = [encode(resize(patch, 400)) for patch in normals[:16]]
    expected = [result.score for result in scorer.score(images)]
    before = batches()
    with ThreadPoolExecutor(16) as pool:
        answered = list(pool.map(lambda image: scores(post(client, image))[0], images * 3))
    assert answered == pytest.approx(expected * 3, rel=1e-5)
    of_one, within_maximum, total = batches() - before
    assert of_one < total == within_maximum


PATCHES = np.zeros((2, 8, 8, 3), np.uint8)
FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\nx\r\n'


@pytest.mark.parametrize(
    ("body", "headers", "status", "code", "cause"),
    [
        (b"", None, 400, "malformed_body", "empty"),
        (b'{"image": 1}', None, 422, "unreadable_image", "not a PNG"),
        (pickle.dumps(PATCHES), None, 422, "unreadable_image", "not a PNG"),
        (npy(PATCHES.astype(object)), None, 422, "unreadable_image", "object"),
        (npy(PATCHES / 255), None, 422, "unreadable_image", "float64"),
        (npy(PATCHES.transpose(0, 3, 1, 2)), None, 422, "unreadable_image", "(2, 3, 8, 8)"),
        (npy(PATCHES[:0]), None, 422, "unreadable_image", "(0, 8, 8, 3)"),
        (npy(PATCHES)[:-1], None, 400, "malformed_body", "383 values"),
        (npy(PATCHES)[:30], None, 400, "malformed_body", "header"),
        (PART % b"images" + b"--b--", None, 400, "malformed_body", "Content-Type"),
        (PART % b"images", FORM, 400, "malformed_body", "end of multipart"),
        (PART % b"site" + b"--b--", FORM, 422, "invalid_parameter", "query string"),
        (b"--b\r\n\r\nx\r\n--b--", FORM, 400, "malformed_body", '"images"'),
        (b"--b\r\n\0\r\n\r\n", FORM, 400, "malformed_body", "multipart"),
        (b"--b--\r\n", FORM, 400, "malformed_body", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_with_its_cause(client, body, headers, status, code, cause):
    assert cause in problem(post(client, body, headers), status, code)


@pytest.mark.parametrize(
    "query",
    [{"sight": "a"}, {"site": "a" * 101}, {"slide": "a" * 257}, {"site": "a\0"}, {"heatmap": "2"}],
)
def test_a_bad_parameter_is_refused_by_name(client, normals, query):
    [name] = query
    assert name in problem(post(client, encode(normals[0]), **query), 422, "invalid_parameter")
