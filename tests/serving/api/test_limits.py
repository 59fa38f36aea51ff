import asyncio
import re
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

from pcir_serving.api.uploads import run_parser
from pcir_serving.errors import Overloaded
from pcir_serving.inference.admission import Capacity, Claim
from pcir_serving.settings import MIB, Settings
from tests.serving.calls import (
    PATIENCE,
    answer,
    begun_upload,
    encode,
    eventually,
    in_thread,
    metric,
    npy,
    post,
    post_form,
    problem,
    samples,
    serving,
    status_from,
    under_load,
)


@pytest.fixture(scope="module")
def process(toy_bundle):
    """A real process with tight limits, since those on connections are its own."""
    options = ["--max-request-mib=1", "--max-request-patches=10", "--max-request-megapixels=0.1"]
    env = {"PCIR_MAX_SIDE": "200", "PCIR_MAX_SITES": "3", "PCIR_MAX_STALL_SECONDS": "2"}
    with serving(toy_bundle, *options, env=env) as both:
        yield both


@pytest.fixture
def tight(process):
    return process[1]


def black(count, side):
    return np.zeros((count, side, side, 3), np.uint8)


def claiming_to_be(width, height):
    png = encode(black(1, 8)[0])
    return png[:16] + struct.pack(">II", width, height) + png[24:]


def test_the_default_limits(client):
    assert len(answer(post(client, npy(black(1024, 1))))["results"]) == 1024
    problem(post(client, npy(black(1025, 1))), 413, "too_many_patches")
    # These files hold no such pixels, so only their headers can have been read.
    assert "4097×8" in problem(post(client, claiming_to_be(4097, 8)), 413, "too_many_pixels")
    problem(post_form(client, [claiming_to_be(4096, 4096)] * 8), 413, "too_many_pixels")


def test_a_body_declared_too_large_is_refused_unread(client):
    with begun_upload(client, b"", 64 * MIB + 1) as connection:
        assert status_from(connection) == 413


def test_a_body_of_undeclared_size_is_cut_off(tight):
    chunks = (bytes(2**16) for _ in range(17))
    assert "1 MiB" in problem(post(tight, chunks), 413, "too_many_bytes")


def test_patches_are_counted_while_a_form_is_read(tight, normals):
    assert len(answer(post_form(tight, [encode(normals[0])] * 10))["results"]) == 10
    parts = b'--b\r\nContent-Disposition: form-data; name="images"\r\n\r\nx\r\n' * 11
    unfinished = post(tight, parts, {"Content-Type": "multipart/form-data; boundary=b"})
    problem(unfinished, 413, "too_many_patches")


def test_pixels_are_limited_for_a_patch_and_for_a_request(tight, normals):
    problem(post(tight, npy(black(1, 201))), 413, "too_many_pixels")
    assert "0.12 megapixels" in problem(post(tight, npy(black(3, 200))), 413, "too_many_pixels")
    results = answer(post_form(tight, [claiming_to_be(9000, 9000), encode(normals[0])]))["results"]
    assert [result["status"] for result in results] == ["rejected", "ok"]
    assert "limit of 200" in results[0]["message"]


def test_slow_and_broken_uploads_give_back_their_room(tight, normals):
    with begun_upload(tight, bytes(100), 1000):
        pass
    with begun_upload(tight, bytes(100), 1000) as stalled:
        answer(post(tight, encode(normals[0])))
        assert status_from(stalled) == 408
    eventually(lambda: metric(tight, "pcir_queue_bytes") == 0)
    assert not samples(tight, "pcir_requests_total", code="500")


def test_past_the_limit_a_site_is_scored_but_not_monitored(tight, normals):
    image = encode(normals[0])
    bodies = [answer(post(tight, image, site=site)) for site in ["default", "b", "c", "d", "e"]]
    assert {body["results"][0]["status"] for body in bodies} == {"ok"}
    assert [body["drift"]["state"] for body in bodies] == ["warming_up"] * 3 + ["unavailable"] * 2
    assert "not monitored" in bodies[-1]["drift"]["message"]
    labels = {sample.labels["site"] for sample in samples(tight, "pcir_patches_total")}
    assert labels == {"default", "b", "c", "OTHER"}

    tight.delete("/v1/drift/c")
    assert answer(post(tight, image, site="f"))["drift"]["patches"] == 1
    monitored = [report["site"] for report in answer(tight.get("/v1/drift"))["sites"]]
    assert monitored == ["b", "default", "f"]


def test_a_full_queue_answers_429_at_once_and_then_recovers(toy_bundle, normals):
    image = encode(normals[0])
    with in_thread(toy_bundle, max_queue_mib=1, max_request_mib=1) as (_, client):
        with begun_upload(client, bytes(MIB - 1), MIB):
            eventually(lambda: metric(client, "pcir_queue_bytes") == MIB - 1)
            refused = post(client, image)
            problem(refused, 429, "overloaded")
            assert refused.headers["retry-after"] == "1"
            with begun_upload(client, b"", len(image)) as unsent:
                assert status_from(unsent) == 429
            assert metric(client, "pcir_rejections_total", reason="overloaded") == 2
        eventually(lambda: post(client, image).status_code == 200)


def test_the_queue_is_bounded_by_patches_and_always_fits_one_request():
    capacity = Capacity(Settings(max_queue_patches=4, max_request_patches=10))
    for _ in range(2):
        with Claim(capacity) as first, Claim(capacity) as second:
            first.grow(patches=10)
            with pytest.raises(Overloaded):
                second.grow(patches=1)


def test_a_gpus_queue_is_longer_unless_it_is_set():
    Capacity(Settings(), "cuda").check(patches=8192)
    for capacity in (Capacity(Settings()), Capacity(Settings(max_queue_patches=2000), "cuda")):
        with pytest.raises(Overloaded):
            capacity.check(patches=2001)


def test_the_queue_is_bounded_by_requests_but_not_by_those_still_arriving():
    capacity = Capacity(Settings(max_queue_requests=1))
    with Claim(capacity) as slow:
        slow.grow(size=10)
        with Claim(capacity) as whole:
            whole.grow(patches=1)
            slow.grow(size=10)
            with pytest.raises(Overloaded):
                slow.grow(patches=1)
        slow.grow(patches=1)


def test_a_large_body_is_parsed_while_the_shared_threads_are_stuck():
    async def scenario():
        loop, release = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, release.wait)
        try:
            return await asyncio.wait_for(run_parser(MIB, lambda: "parsed"), PATIENCE)
        finally:
            release.set()

    assert asyncio.run(scenario()) == "parsed"


def test_a_stranger_learns_nothing_of_a_full_queue(toy_bundle, normals):
    body, key = npy(np.stack(normals * 5)), {"Authorization": "Bearer key"}
    with (
        in_thread(toy_bundle, max_queue_requests=1, api_keys="key") as (_, client),
        under_load(lambda: post(client, body, key).status_code) as statuses,
    ):
        eventually(lambda: 429 in statuses)
        assert {post(client, b"x").status_code for _ in range(30)} == {401}


def test_a_flood_gets_only_200_and_429_and_each_is_counted(toy_bundle, normals):
    with in_thread(toy_bundle, max_queue_requests=1) as (_, client):
        body = npy(np.stack(normals))
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda _: client.post("/v1/score", content=body), range(48)))
        refused = [reply for reply in replies if reply.status_code != 200]
        assert 0 < len(refused) < len(replies)
        for reply in refused:
            problem(reply, 429, "overloaded")
        counted = metric(client, "pcir_requests_total", route="/v1/score", code="429")
        assert counted == len(refused)


def hung_up_on(connection, drip):
    """Keeps sending until the server has closed the connection, and gives what it said."""
    connection.settimeout(0.2)
    said, deadline = b"", time.monotonic() + PATIENCE
    with suppress(ConnectionError):
        while time.monotonic() < deadline:
            connection.sendall(drip)
            with suppress(TimeoutError):
                if not (more := connection.recv(4096)):
                    return said
                said += more
    assert time.monotonic() < deadline
    return said


def test_callers_who_dawdle_are_hung_up_on_and_hurt_nobody(tight, normals):
    probe = b"GET /livez HTTP/1.1\r\n"
    upload = b"POST /v1/%s HTTP/1.1\r\nContent-Length: 100000\r\n\r\nPK\x03\x04"
    cases = [  # What is sent at first, what is sent again and again, and the answer.
        (b"", b"", b""),
        (probe + b"Slow: ", b"x", b""),
        (probe + b"\r\n" + probe + b"Slow: ", b"x", b"200"),
        (probe + b"Endless: ", b"x" * 70_000, b"400"),
        (upload % b"score", b"x", b"408"),
        (upload % b"jobs", b"x", b"408"),
        (upload % b"nowhere", b"x", b"404"),
    ]

    def dawdle(case):
        with socket.create_connection((tight.base_url.host, tight.base_url.port)) as connection:
            connection.sendall(case[0])
            return hung_up_on(connection, case[1])[9:12]

    with ThreadPoolExecutor(len(cases)) as pool:
        answers = pool.map(dawdle, cases)
        answer(post(tight, encode(normals[0])))
        assert list(answers) == [case[2] for case in cases]
    assert metric(tight, "pcir_rejections_total", reason="slow_headers") == 2


def test_newcomers_are_not_kept_waiting_by_a_busy_connection(process):
    def ask(name, times):
        connection = stack.enter_context(socket.create_connection(address, PATIENCE))
        head = f"GET /v1/model HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: {name}\r\n\r\n"
        connection.sendall(times * head.encode())

    def answered():
        return re.findall(r'"request_id": "(busy|new)"', server.log())

    server, client = process
    with ExitStack() as stack:
        address = client.base_url.host, client.base_url.port
        [worker] = server.workers()
        worker.suspend()
        try:
            ask("busy", times=30)
            for _ in range(90):
                ask("new", times=1)
        finally:
            worker.resume()
        eventually(lambda: len(answered()) == 120)
        assert answered()[-1] == "busy"


def test_a_request_that_came_before_the_hang_up_is_answered(process):
    request = b"HEAD /absent HTTP/1.1\r\nHost: localhost\r\n\r\n"
    [worker], url = process[0].workers(), process[1].base_url
    with socket.create_connection((url.host, url.port), PATIENCE) as connection:
        connection.sendall(request)
        assert status_from(connection) == 404
        time.sleep(0.1)
        worker.suspend()
        time.sleep(0.1)
        connection.sendall(request)
        time.sleep(2.5)
        worker.resume()
        assert status_from(connection) == 404


def test_a_cancelled_request_counts_for_nothing(process, normals):
    (server, client), body = process, npy(np.stack(normals[:10]))
    [worker], before = (
        server.workers(),
        metric(client, "pcir_rejections_total", reason="malformed_body"),
    )
    worker.suspend()
    with begun_upload(client, body, len(body), site="synthetic-b"):
        pass
    worker.resume()
    eventually(lambda: metric(client, "pcir_rejections_total", reason="malformed_body") > before)
    assert not samples(client, "pcir_patches_total", site="synthetic-b")
    problem(client.get("/v1/drift/synthetic-b"), 404, "not_found")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's counters")
def test_a_large_form_never_reaches_the_disk(toy_bundle):
    image = encode(np.zeros((2000, 2000, 3), np.uint8), "BMP")
    with in_thread(toy_bundle) as (_, client):
        before = psutil.Process().io_counters().write_chars
        assert "2000×2000" in answer(post_form(client, [image]))["results"][0]["message"]
        assert psutil.Process().io_counters().write_chars - before < len(image) / 10
