"""Keys, TLS, the logs and the Python client, on one server that has them all."""

import hashlib
import json
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from dataclasses import replace

import httpx
import numpy as np
import pytest
from PIL import Image

from pcir import InputError, PcirError
from pcir.client import Client, ServerError
from pcir_cli.local_server import running_server
from pcir_serving import preflight
from pcir_serving.access import Access
from pcir_serving.errors import Forbidden
from pcir_serving.settings import MIB, Settings
from pcir_serving.state.store import Store
from tests.serving.calls import (
    PATIENCE,
    answer,
    encode,
    ended,
    eventually,
    metric,
    post,
    problem,
    submit,
    zipped,
)

KEY, FILED_KEY = "first-key-b1946ac9", "filed-key-591785b7"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is needed to make a certificate")
    folder = tmp_path_factory.mktemp("access")
    (folder / "keys").write_text(f"# The scanner room\n{FILED_KEY}\r\n\n")
    command = (
        "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=pcir"
    )
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def server(toy_bundle, folder):
    files = {"api-key-file": "keys", "tls-cert": "cert.pem", "tls-key": "key.pem", "audit-log": "a"}
    options = [f"--{option}={folder / name}" for option, name in files.items()]
    options += [
        "--workers=1",
        "--max-request-patches=4",
        "--max-request-mib=1",
        "--max-queue-mib=1",
    ]
    with running_server(toy_bundle, *options, env={"PCIR_API_KEYS": f"{KEY}, other"}) as server:
        yield server._replace(url=server.url.replace("http", "https"))


@pytest.fixture
def trust(folder):
    return ssl.create_default_context(cafile=folder / "cert.pem")


@pytest.fixture
def stranger(server, trust):
    with httpx.Client(base_url=server.url, verify=trust, trust_env=False, timeout=PATIENCE) as http:
        yield http


@pytest.fixture
def holder(server, trust):
    options = {"headers": {"Authorization": f"Bearer {KEY}"}, "timeout": PATIENCE}
    with httpx.Client(base_url=server.url, verify=trust, trust_env=False, **options) as http:
        yield http


@pytest.fixture
def connect(server, folder):
    return lambda **options: Client(
        server.url, **{"api_key": KEY, "ca_file": folder / "cert.pem", **options}
    )


def test_every_route_but_the_probes_and_the_page_needs_a_key(stranger, holder):
    paths = answer(holder.get("/openapi.json"))["paths"] | {"/openapi.json": ["get"]}
    opened = {
        path
        for path, methods in paths.items()
        for method in methods
        if stranger.request(method, re.sub("{.*?}", "0", path)).status_code != 401
    }
    assert opened == {"/v2/health/live", "/v2/health/ready"}
    assert stranger.get("/").status_code == 200


@pytest.mark.parametrize("given", [b"Bearer", b"Bearer first-key", b"Bearer \xff", KEY.encode()])
def test_a_wrong_key_is_refused(stranger, given):
    response = stranger.get("/v1/model", headers={"Authorization": given})
    problem(response, 401, "unauthorized")
    assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("key", [KEY, "other", FILED_KEY])
def test_any_of_the_keys_will_do(stranger, key):
    answer(stranger.get("/v1/model", headers={"Authorization": f"bearer {key}"}))


def test_logs_have_request_ids_and_no_names(server, folder, holder, normals):
    image = encode(normals[0])
    sent = {"files": {"images": ("patient-17.png", image)}, "params": {"slide": "patient-17"}}
    response = holder.post("/v1/score", headers={"X-Request-ID": "trace-1"}, **sent)
    assert response.headers["x-request-id"] == "trace-1"
    unfit = holder.get("/patient-17", headers={"X-Request-ID": "patient-17.png"})
    id = submit(holder, zipped({"patient-17.png": image}))
    ended(holder, id)

    lines = {line.get("request_id"): line for line in map(json.loads, server.log().splitlines())}
    assert (lines["trace-1"]["route"], lines["trace-1"]["status"]) == ("/v1/score", 200)
    assert lines[unfit.headers["x-request-id"]]["status"] == 404
    audit = (folder / "a").read_text()
    live, from_job = map(json.loads, audit.splitlines()[-2:])
    assert (live["request_id"], from_job["job"]) == ("trace-1", id)
    assert live["revision"] == response.json()["revision"]
    for line in (live, from_job):
        assert line["image_sha256"] == hashlib.sha256(image).hexdigest()
        assert line["model"] == response.json()["model"]
        assert line["score"] == response.json()["results"][0]["score"]
    assert live["slide"] == "patient-17"
    assert "patient-17" not in server.log() + holder.get("/metrics").text
    for private in ("patient-17.png", KEY, FILED_KEY):
        assert private not in server.log() + audit


def test_the_log_passes_on_no_librarys_line_and_no_exceptions_text():
    script = """if True:
        import logging, warnings
        from pcir_serving.monitoring.logs import log_to_stderr
        log_to_stderr("json")
        name = "patient-" + "17"
        for library in ("pcir.slides.run", "tifffile"):
            logging.getLogger(library).error(name)
        warnings.warn(name)
        try:
            open(name)
        except OSError:
            logging.getLogger("pcir_serving.api").exception("A request failed.")
    """
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "patient-17" not in said
    assert json.loads(said)["traceback"].endswith("FileNotFoundError")


def test_the_client_gives_what_the_library_gives(connect, scorer, normals, tmp_path):
    (tmp_path / "a.png").write_bytes(encode(normals[0]))
    images = [tmp_path / "a.png", tmp_path / "absent.png", b"junk", np.zeros((4, 4, 3))]
    images += [Image.fromarray(normals[1]).convert("L"), encode(normals[2]), *normals[:7]]
    with connect(chunk_size=10) as client:  # More than this server takes at once.
        results = client.score(iter(images), "Synthetic-A", slide="s1")
        assert client.drift("Synthetic-A").patches == 10
        assert client.describe()["model"] == scorer.bundle.model
        assert len(client.score(normals[:1], heatmap=True)[0].heatmap) == 3
    for got, wanted in zip(results, scorer.score(images, "Synthetic-A", slide="s1"), strict=True):
        assert got.score == pytest.approx(wanted.score)
        assert replace(got, score=None, p_value=None) == replace(wanted, score=None, p_value=None)


def test_the_client_loses_nothing_to_one_oversized_image(connect, normals):
    with connect() as client:
        results = client.score([normals[0], np.zeros((700, 700, 3), np.uint8), normals[1]])
    assert [result.status for result in results] == ["ok", "rejected", "ok"]
    assert "1 MiB" in results[1].message


def test_the_client_waits_out_a_full_queue(connect, holder, trust, normals):
    def refusals():
        return metric(holder, "pcir_rejections_total", reason="overloaded")

    def make_room():
        eventually(lambda: refusals() == 2)
        hog.close()

    plain = socket.create_connection(("127.0.0.1", holder.base_url.port))
    with trust.wrap_socket(plain, server_hostname="127.0.0.1") as hog:
        head = f"POST /v1/score HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {MIB}"
        hog.sendall(f"{head}\r\n\r\n".encode() + bytes(MIB - 1))
        eventually(lambda: metric(holder, "pcir_queue_bytes") == MIB - 1)
        with connect(retries=0) as client, pytest.raises(ServerError) as raised:
            client.score(normals[:1])
        assert (raised.value.status, raised.value.code) == (429, "overloaded")
        threading.Thread(target=make_room).start()
        with connect() as client:
            assert client.score(normals[:1])[0].status == "ok"
    answer(post(holder, encode(normals[0])))


@pytest.mark.parametrize(
    ("options", "reason"), [({"api_key": "wrong"}, "not known"), ({"ca_file": None}, "CERTIFICATE")]
)
def test_the_client_says_why_it_was_not_let_in(connect, options, reason):
    with connect(**options) as client, pytest.raises(ServerError, match=reason):
        client.describe()


def test_beyond_loopback_takes_a_key_or_the_flag():
    with pytest.raises(InputError, match="--allow-unauthenticated"):
        Access(Settings()).check_binding("0.0.0.0")
    with pytest.raises(Forbidden):
        Access(Settings()).check_source({}, "192.0.2.1")
    for address in ("127.0.0.1", "::1", "::ffff:127.0.0.1"):
        Access(Settings()).check_source({}, address)
    for settings in (Settings(api_keys=KEY), Settings(allow_unauthenticated=True)):
        Access(settings).check_binding("0.0.0.0")


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("api_keys", " , ", "holds no API key"),
        ("api_key_file", "empty", "holds no API key"),
        ("api_key_file", "absent", "cannot be read"),
        ("tls_cert", "empty", "PEM certificate"),
        ("tls_key", "empty", "needs --tls-cert"),
        ("audit_log", "absent/audit", "cannot be written"),
        ("job_roots", "absent", "not a folder"),
        ("job_folder", "empty/jobs", "cannot be used"),
    ],
)
def test_a_bad_setting_stops_the_start(tmp_path, monkeypatch, name, value, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    with pytest.raises(InputError, match=reason):
        preflight.check(Settings.of(state="state", **{name: value}))


def test_a_password_is_in_no_message(monkeypatch):
    for url in ("postgres://u:hunter2@127.0.0.1/db", "postgresql://127.0.0.1/db?password=hunter2"):
        assert "hunter2" not in f"{Store(url)} {Settings(state=url, api_keys='hunter2')!r}"
    for url in ("postgresql://u:a@hunter2@127.0.0.1/db", "mysql://u:hunter2@127.0.0.1/db"):
        with pytest.raises(InputError) as raised:
            Store(url)
        assert "hunter2" not in str(raised.value)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(PcirError, match='needs the "postgres" extra'):
        Store("postgresql://127.0.0.1/db")


def test_the_client_names_a_certificate_that_it_cannot_use(tmp_path):
    with pytest.raises(InputError, match=r"absent\.pem cannot be used"):
        Client(ca_file=tmp_path / "absent.pem")
    with pytest.raises(InputError, match="URL cannot be used"):
        Client("http://127.0.0.1:port")
