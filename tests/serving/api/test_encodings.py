"""JSON with base64, and compressed bodies."""

import base64
import codecs
import gzip
import json
import zlib

import httpx
import numpy as np
import pytest

from pcir_serving.settings import MIB
from tests.parser_race import raced
from tests.serving.calls import (
    answer,
    base64_of,
    encode,
    metric,
    npy,
    post,
    post_form,
    problem,
    rows_of,
    zipped,
)

JSON = {"Content-Type": "application/json"}
GZIP = {"Content-Encoding": "gzip"}
PACKERS = [
    ("gzip", gzip.compress),
    ("X-GZIP", gzip.compress),
    ("deflate", zlib.compress),
    ("identity", bytes),
]


def scores(response):
    return [result["score"] for result in answer(response)["results"]]


def test_base64_as_people_write_it_scores_as_the_file_does(client, scorer, normals):
    image = encode(normals[0])
    images = [
        base64_of(image),
        base64.encodebytes(image).decode(),
        base64.urlsafe_b64encode(image).decode().rstrip("="),
        f"data:image/png;base64,{base64_of(image)}",
    ]
    body = json.dumps({"images": images}, indent=2).encode()
    for headers, start in [(JSON, b""), (None, codecs.BOM_UTF8)]:
        response = post(client, start + body, headers)
        assert scores(response) == pytest.approx(scores(post(client, image)) * 4)
        assert response.json()["revision"] == scorer.bundle.revision


def test_another_threads_parsing_spoils_no_array(client, normals):
    body = npy(np.stack(normals[:2]))
    expected = scores(post(client, body))
    with raced():
        assert scores(post(client, body)) == expected


def test_in_json_a_bad_image_is_a_result(client, normals):
    images = ["patch é.png", base64_of(b"no image"), base64_of(encode(normals[0]))]
    results = answer(client.post("/v1/score", json={"images": images}))["results"]
    assert [result["status"] for result in results] == ["rejected", "rejected", "ok"]
    assert "not base64" in results[0]["message"]


@pytest.mark.parametrize(
    ("body", "status", "code", "cause"),
    [
        (b'{"images": ["a"', 400, "malformed_body", "not valid JSON"),
        (b'{"images":' + b"[" * 2000, 400, "malformed_body", "not valid JSON"),
        (b'["a"]', 400, "malformed_body", "object with images"),
        (b'{"images": []}', 422, "invalid_parameter", "at least 1"),
        (b'{"images": [1]}', 422, "invalid_parameter", "images.0"),
        (b'{"images": ["a"], "site": "a"}', 422, "invalid_parameter", '"site"'),
        (json.dumps({"images": [""] * 1025}), 413, "too_many_patches", "1024"),
        (b'{"images": [' + b"[]," * 10**6, 413, "too_many_patches", "1024"),
    ],
    ids=lambda value: "" if len(str(value)) > 30 else None,
)
def test_bad_json_is_refused_with_its_cause(client, body, status, code, cause):
    assert cause in problem(post(client, body, JSON), status, code)


def test_json_of_too_many_values_is_refused_unparsed(client):
    response = client.post("/v1/feedback", json=dict.fromkeys(range(300_000), 0))
    assert "262,144 values" in problem(response, 413, "too_many_bytes")


@pytest.mark.parametrize(("encoding", "pack"), PACKERS)
def test_a_compressed_body_of_any_kind_is_scored(client, normals, encoding, pack):
    array = npy(np.stack(normals[:64]))  # It unpacks in several pieces.
    header = {"Content-Encoding": encoding}
    expected = scores(post(client, array))
    assert scores(post(client, pack(array), header)) == pytest.approx(expected)
    form = httpx.Request("POST", "/", files={"images": encode(normals[0])})
    header["Content-Type"] = form.headers["Content-Type"]
    assert scores(post(client, pack(form.read()), header)) == pytest.approx(expected[:1])


def test_a_compressed_job_is_scored(client, normals):
    body = gzip.compress(zipped({"a.png": encode(normals[0])}))
    assert (
        len(rows_of(client, client.post("/v1/jobs", content=body, headers=GZIP).json()["id"])) == 1
    )


def test_limits_hold_once_a_body_is_unpacked(client):
    bomb = gzip.compress(bytes(65 * MIB), 1)
    assert "64 MiB" in problem(post(client, bomb, GZIP), 413, "too_many_bytes")
    assert metric(client, "pcir_queue_bytes") == 0


def test_a_damaged_or_unknown_compression_is_named(client, normals):
    image = encode(normals[0])
    packed = gzip.compress(image)
    for body in (packed[:-4], packed[:-8] + bytes(8), packed * 2, gzip.compress(b"") * 5000, image):
        assert "Content-Encoding" in problem(post(client, body, GZIP), 400, "malformed_body")
    problem(post(client, image, {"Content-Encoding": "br"}), 415, "unsupported_encoding")


def test_a_slide_is_refused_and_pointed_to_slide_scoring(client):
    slide = encode(np.zeros((3000, 5000, 3), np.uint8), "JPEG")
    assert "pcir slide" in problem(post(client, slide), 413, "too_many_pixels")
    region = encode(np.zeros((3000, 3000, 3), np.uint8), "JPEG")
    assert "pcir slide" in problem(post(client, region), 422, "unreadable_image")
    for result in answer(post_form(client, [slide, region]))["results"]:
        assert result["status"] == "rejected"
        assert "pcir slide" in result["message"]


def test_a_preview_gives_back_its_room_in_the_queue(client, normals):
    response = client.post("/v1/preview", content=encode(normals[0], "TIFF"))
    assert response.content.startswith(b"\x89PNG")
    problem(client.post("/v1/preview", content=b"no image"), 422, "unreadable_image")
    assert metric(client, "pcir_queue_patches") == 0


@pytest.mark.parametrize("site", ["..", " . "])
def test_a_site_that_no_url_could_name_is_refused(client, normals, site):
    assert "dots" in problem(post(client, encode(normals[0]), site=site), 422, "invalid_parameter")
