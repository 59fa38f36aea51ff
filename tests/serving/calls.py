"""How the tests talk to a server."""

import base64
import csv
import io
import logging
import socket
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import httpx
import numpy as np
import uvicorn
from PIL import Image
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from pcir_cli.local_server import running_server
from pcir_serving.settings import Settings

PATIENCE = 60


@contextmanager
def serving(bundle, *options, env=None):
    """`pcir serve` in a process of its own, for tests in which the process matters."""
    env = {"PCIR_WORKERS": "1", **(env or {})}
    with running_server(bundle, *options, env=env) as server, connect(server.url) as client:
        yield server, client


class ThreadedServer(NamedTuple):
    url: str
    lines: io.StringIO

    def log(self):
        return self.lines.getvalue()


@contextmanager
def in_thread(bundle, **settings):
    """The real service on a thread of this process, which starts in a fraction of a second.

    Such servers share this process's log and counters. `samples` gives what was counted since.
    """
    from pcir_serving import service

    with ExitStack() as stack:
        temporary = stack.enter_context(tempfile.TemporaryDirectory())
        settings["state"] = str(settings.get("state", temporary))
        given = Settings.of(bundle=str(bundle), workers=1, threads=1, **settings)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        lines, client = stack.enter_context(_collected_log()), stack.enter_context(connect(url))
        config = uvicorn.Config(service.Pcir.to_asgi(), lifespan="on", log_config=None, ws="none")
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        with (
            mock.patch.object(Settings, "of", return_value=given),
            mock.patch.object(service, "dedicate"),
        ):
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            eventually(lambda: server.started or not thread.is_alive())
            assert server.started, lines.getvalue()
            client.get("/readyz")  # BentoML knows one service, and the guard now keeps this one.
        client.counted_before = {
            _series(sample): sample.value
            for family in REGISTRY.collect()
            for sample in family.samples
            if family.type != "gauge"
        }
        yield ThreadedServer(url, lines), client


@contextmanager
def _collected_log():
    handler = logging.StreamHandler(io.StringIO())
    loggers = [logging.getLogger(name) for name in ("pcir_serving", "uvicorn.error")]
    loggers[0].setLevel(logging.INFO)
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield handler.stream
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def connect(url):
    """Each request has a new connection, which any worker may take."""
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE, limits=limits)


def encode(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def base64_of(data):
    return base64.b64encode(data).decode()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def post(client, body, headers=None, **query):
    return client.post("/v1/score", content=body, headers=headers, params=query)


def post_form(client, images, **query):
    files = [("images", (f"{index}.png", image)) for index, image in enumerate(images)]
    return client.post("/v1/score", files=files, params=query)


def answer(response):
    assert response.status_code == 200, response.text
    return response.json()


def problem(response, status, code):
    """The problem's detail, once its form is checked."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    body = response.json()
    assert (body["status"], body["code"]) == (status, code)
    return body["detail"]


def drift(client, site):
    return answer(client.get(f"/v1/drift/{site}"))


def _series(sample):
    return sample.name, frozenset(sample.labels.items())


def samples(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    before = getattr(client, "counted_before", {})
    return [
        sample._replace(value=sample.value - before.get(_series(sample), 0))
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
        if sample.value != before.get(_series(sample))
    ]


def metric(client, name, **labels):
    return sum(sample.value for sample in samples(client, name, **labels))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


@contextmanager
def begun_upload(client, start, length, site="default"):
    """A socket on which a request has sent only the `start` of its body."""
    address = client.base_url.host, client.base_url.port
    with socket.create_connection(address, PATIENCE) as connection:
        head = f"POST /v1/score?site={site} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}"
        head += f"\r\nAuthorization: {client.headers.get('Authorization')}"
        connection.sendall(head.encode() + b"\r\n\r\n" + start)
        yield connection


def status_from(connection):
    with connection.makefile("rb") as file:
        return int(file.readline().split()[1])


@contextmanager
def under_load(call, threads=3):
    """Repeats `call` meanwhile. The list grows with each response, or failure to get one."""
    outcomes, stop = [], threading.Event()

    def repeat():
        while not stop.is_set():
            try:
                outcomes.append(call())
            except httpx.TransportError as error:
                outcomes.append(error)
            time.sleep(0.01)

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(repeat) for _ in range(threads)]
        try:
            await_more(outcomes)
            yield outcomes
        finally:
            stop.set()
    for each in running:
        each.result()


def await_more(outcomes, count=10):
    wanted = len(outcomes) + count
    eventually(lambda: len(outcomes) >= wanted)


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


def long_archive(patch, rows):
    """Small, but with many rows to score."""
    manifest = "path,slide\n" + "".join(f"a.png,s{row}\n" for row in range(rows))
    return zipped({"a.png": encode(patch), "manifest.csv": manifest})


def submit(client, archive=None, *, path=None, **query):
    body = {"content": archive} if path is None else {"json": {"path": str(path)}}
    response = client.post("/v1/jobs", params=query, **body)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def job(client, id):
    return answer(client.get(f"/v1/jobs/{id}"))


def ended(client, id, state="done"):
    """Patience runs from the job's last change, as a long one is slow on a loaded machine."""
    while (found := job(client, id))["state"] in ("queued", "running"):
        eventually(lambda: job(client, id) != found)
    assert found["state"] == state, found
    return found


def rows_of(client, id):
    ended(client, id)
    return list(csv.DictReader(io.StringIO(client.get(f"/v1/jobs/{id}/results").text)))
