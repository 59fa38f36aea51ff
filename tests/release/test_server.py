"""Each route, setting, error code, metric and client call that release 0.1.0 documented."""

import io
import json
import shutil
import socket
import ssl
import tarfile
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from ipaddress import ip_address

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import pcir
from pcir.client import Client, ServerError
from tests.release.compatibility import assert_fields_kept, assert_values_kept
from tests.release.inputs import SITE, patch, png, stored_json, zip_of_patches
from tests.release.programs import eventually, finished_job, free_port, serving
from tests.release.test_stored import read_expected

KEY, FILED_KEY = "a" * 64, "b" * 64
RELEASED = stored_json("expected/server.json")
DESCRIBED = stored_json("expected/toy-fp32.json")["describe"]
METRICS = {
    "pcir_patches_total": {"site", "status"},
    "pcir_anomalies_total": {"site"},
    "pcir_p_value_bucket": {"site"},
    "pcir_requests_total": {"route", "method", "code"},
    "pcir_rejections_total": {"reason"},
    "pcir_request_seconds_bucket": {"route"},
    "pcir_stage_seconds_bucket": {"stage"},
    "pcir_batch_size_bucket": set(),
    "pcir_queue_patches": set(),
    "pcir_queue_bytes": set(),
    "pcir_drift_state": {"site", "state"},
    "pcir_drift_cause": {"site", "signal"},
    "pcir_drift_signal": {"site", "signal"},
    "pcir_drift_threshold": {"site", "signal"},
    "pcir_drift_window_slides": {"site"},
    "pcir_drift_window_patches": {"site"},
    "pcir_state_up": set(),
    "pcir_drift_dropped_patches_total": set(),
    "pcir_audit_dropped_total": set(),
    "pcir_jobs": {"state"},
    "pcir_workers": set(),
    "pcir_model_info": {"model", "detector", "precision", "runtime", "version"},
    "pcir_false_alarm_rate": set(),
}


@pytest.fixture(scope="module")
def folder(released, tmp_path_factory):
    folder = shutil.copytree(released, tmp_path_factory.mktemp("server") / "files")
    (folder / "keys").write_text(f"# One a line.\n{FILED_KEY}\n")
    write_certificate(folder / "cert.pem", folder / "key.pem")
    return folder


@pytest.fixture(scope="module")
def http(folder):
    """A server with keys and TLS, which is given every flag."""
    port = free_port()
    flags = f"""
        --host 127.0.0.1 --port {port} --workers 1 --threads 1 --runtime cpu --log-format json
        --false-alarm-rate 0.05 --max-request-mib 64 --max-request-patches 1024
        --max-request-megapixels 128 --max-side 4096 --max-upload-seconds 60 --max-stall-seconds 10
        --max-queue-mib 80 --max-queue-patches 1280 --max-queue-requests 128 --max-sites 256
        --max-jobs 16 --max-ended-jobs 100 --max-job-mib 4096 --max-job-files 100000
        --job-lease-seconds 20"""
    with serving(
        *(folder / "log", folder / "toy-fp32", *flags.split(), "--state", folder / "new-state"),
        *("--api-key-file", folder / "keys", "--audit-log", folder / "audit.jsonl"),
        *("--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem"),
        *(
            "--job-folder",
            folder / "jobs",
            "--job-roots",
            f"{folder / 'tiles'},{folder / 'patches'}",
        ),
        port=port,
        environment={"PCIR_API_KEYS": f"{'c' * 64},{KEY}"},
        scheme="https",
        verify=ssl.create_default_context(cafile=folder / "cert.pem"),
        headers={"Authorization": f"Bearer {KEY}"},
    ) as http:
        yield http


@pytest.fixture(scope="module")
def limited(folder):
    """A server with no keys and low limits, which is set up by variables alone."""
    settings = {
        "BUNDLE": folder / "toy-int8",
        "HOST": "127.0.0.1",
        "ALLOW_UNAUTHENTICATED": "true",
        "RUNTIME": "cpu",
        "STATE": folder / "limited-state",
        "LOG_FORMAT": "text",
        "AUDIT_LOG": folder / "limited-audit.jsonl",
        "JOB_FOLDER": folder / "limited-jobs",
        "JOB_ROOTS": folder,
        "FALSE_ALARM_RATE": 0.1,
        "MAX_REQUEST_MIB": 0.125,
        "MAX_QUEUE_MIB": 0.125,
        "MAX_REQUEST_PATCHES": 4,
        "MAX_SIDE": 64,
        "MAX_STALL_SECONDS": 2,
        "MAX_JOBS": 1,
    }
    environment = {f"PCIR_{name}": str(value) for name, value in settings.items()}
    with serving(folder / "limited-log", environment=environment) as http:
        yield http


def write_certificate(certificate_file, key_file):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=pcir"), timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    certificate_file.write_bytes(certificate.public_bytes(pem))
    key_file.write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))


def form(*files):
    return [("images", (f"{number}.png", data)) for number, data in enumerate(files)]


def assert_problem(reply, status, code):
    assert reply.headers["Content-Type"] == "application/problem+json"
    problem = reply.json()
    assert (reply.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert problem.keys() >= {"type", "title", "detail"}


def samples(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


@contextmanager
def unfinished_upload(http, size):
    """A request whose last byte never comes."""
    connection = HTTPConnection(http.base_url.host, http.base_url.port, timeout=60)
    try:
        connection.request("POST", "/v1/score", bytes(size), {"Content-Length": str(size + 1)})
        yield connection
    finally:
        connection.close()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "BMP"])
def test_one_image_scores_as_in_python(http, folder, kind):
    file = io.BytesIO()
    Image.fromarray(patch(0)).save(file, kind)
    query = {"site": SITE, "slide": "031", "heatmap": "true"}
    answer = http.post("/v1/score", params=query, content=file.getvalue()).json()
    assert_fields_kept(RELEASED["score"]["results"], answer["results"])
    assert (answer["model"], answer["drift"]["site"]) == (DESCRIBED["model"], SITE)
    scorer = pcir.load(folder / "toy-fp32")
    (expected,) = scorer.score([file.getvalue()], SITE, slide="031", heatmap=True)
    assert_values_kept(asdict(expected), answer["results"][0])


def test_a_form_scores_what_it_can(http, folder):
    files = form(png(patch(0)), (folder / "patches/glass.png").read_bytes(), b"no image")
    results = http.post("/v1/score", files=files).json()["results"]
    assert [(result["name"], result["site"], result["status"]) for result in results] == [
        ("0.png", "default", "ok"),
        ("1.png", "default", "background"),
        ("2.png", "default", "rejected"),
    ]


@pytest.mark.parametrize("shape", [(48, 48, 3), (2, 48, 48, 3)])
def test_an_array_is_scored(http, shape):
    file = io.BytesIO()
    np.save(file, np.broadcast_to(patch(0), shape))
    results = http.post("/v1/score", content=file.getvalue()).json()["results"]
    assert [result["status"] for result in results] == ["ok"] * (len(shape) - 2)


def test_drift_is_reported_and_reset(http):
    http.post("/v1/score?site=leiden&slide=1", content=png(patch(0)))
    eventually(lambda: http.get("/v1/drift/leiden").json().get("patches"))
    report = http.get("/v1/drift/leiden").json()
    assert_fields_kept(RELEASED["drift"], report)
    assert (report["state"], report["slides"], report["patches"]) == ("warming_up", 1, 1)
    assert "leiden" in [report["site"] for report in http.get("/v1/drift").json()["sites"]]
    eventually(lambda: http.get("/v1/drift/leiden/history").json()["points"])
    assert_fields_kept(RELEASED["history"], http.get("/v1/drift/leiden/history").json())
    assert http.delete("/v1/drift/leiden").status_code == 204
    assert http.get("/v1/drift/leiden").json()["patches"] == 0


def test_the_model_is_described_and_reloaded(http, folder):
    assert_values_kept(DESCRIBED, http.get("/v1/model").json())
    graph = folder / "toy-fp32/scorer.onnx"
    aside = graph.rename(folder / "aside")
    try:
        assert_problem(http.post("/v1/model/reload"), 422, "bad_bundle")
    finally:
        aside.rename(graph)
    assert_values_kept(DESCRIBED, http.post("/v1/model/reload").json())


def test_a_job_scores_an_archive(http, folder):
    reply = http.post("/v1/jobs", params={"site": SITE}, content=zip_of_patches(3))
    assert reply.status_code == 202
    job = finished_job(http, reply.json())
    released = read_expected(folder, "server.json")["job"]
    assert_values_kept(released | {"id": job["id"], "created": job["created"]}, job)
    assert http.get("/v1/jobs").json()["jobs"][0]["id"] == job["id"]
    url = f"/v1/jobs/{job['id']}"
    assert len(http.get(f"{url}/results?format=csv").text.splitlines()) == 4
    assert http.get(f"{url}/results?format=parquet").content.startswith(b"PAR1")
    assert http.delete(f"{url}?purge=true").json()["id"] == job["id"]
    assert_problem(http.get(url), 404, "not_found")


def test_a_job_takes_a_tar_with_a_layout(http, folder):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.add(folder / "patches/normal-0.png", "leiden/007/a.png")
    job = http.post("/v1/jobs?layout=site/slide", content=file.getvalue()).json()
    assert finished_job(http, job)["summary"]["sites"]["leiden"]["ok"] == 1


def test_a_job_takes_a_path_under_a_root(http, folder):
    for path, rows in [("manifest.csv", 2), (str(folder / "patches/normal-0.png"), 1)]:
        job = finished_job(http, http.post("/v1/jobs", json={"path": path}).json())
        assert (job["state"], job["total"], job["done"]) == ("done", rows, rows)
    assert_problem(http.post("/v1/jobs", json={"path": str(folder / "slides")}), 403, "forbidden")


def test_keys_guard_all_but_the_probes_and_the_console(http):
    wrong, filed = ({"Authorization": f"Bearer {key}"} for key in ("wrong", FILED_KEY))
    for route in ("/livez", "/readyz", "/"):
        assert http.get(route, headers=wrong).status_code == 200
    for route in ("/v1/model", "/metrics", "/openapi.json"):
        assert_problem(http.get(route, headers=wrong), 401, "unauthorized")
        assert http.get(route, headers=filed).status_code == 200


def test_a_request_is_logged_under_its_id(http, folder):
    reply = http.post("/v1/score", content=png(patch(0)), headers={"X-Request-ID": "case_1"})
    assert reply.headers["X-Request-ID"] == "case_1"
    eventually(lambda: "case_1" in (folder / "log").read_text())
    line = next(line for line in (folder / "log").read_text().splitlines() if "case_1" in line)
    fields = {"time", "level", "message", "pid", "method", "route", "status", "seconds"}
    assert json.loads(line).keys() >= fields | {"request_id"}
    assert "case_1" in (folder / "audit.jsonl").read_text()


def test_metrics_keep_their_names_and_labels(http):
    files = form(*(png(patch(number, anomalous=number > 3)) for number in range(8)))
    http.post("/v1/score", params={"site": "synthetic-b", "slide": "1"}, files=files)
    http.post("/v1/score", content=b"no image")
    eventually(lambda: http.get("/v1/drift/synthetic-b").json().get("patches"))
    found = samples(http)
    for name, labels in METRICS.items():
        assert any(s.name == name and s.labels.keys() >= labels for s in found), name
    stages = {sample.labels.get("stage") for sample in found}
    assert stages >= {"read", "queue", "decode", "model", "flush"}
    counted = {"site": "synthetic-b", "status": "ok"}.items()
    patches = [s for s in found if s.name == "pcir_patches_total" and s.labels.items() >= counted]
    assert sum(sample.value for sample in patches) == 8


def test_the_client(http, folder):
    url, images = str(http.base_url), [folder / "patches/normal-0.png", patch(1), b"no image"]
    options = {"ca_file": folder / "cert.pem", "chunk_size": 2, "retries": 1}
    with Client(url, api_key=KEY, **options) as client:
        results = client.score(images, site="utrecht", slide="031", heatmap=True)
        eventually(lambda: http.get("/v1/drift/utrecht").is_success)
        report = client.drift("utrecht")
    expected = pcir.load(folder / "toy-fp32").score(images, "utrecht", slide="031", heatmap=True)
    assert_values_kept(list(map(asdict, expected)), list(map(asdict, results)))
    assert (report.site, report.state) == ("utrecht", "warming_up")
    assert report.signals["acquisition"].threshold > 0

    with Client(url=url, api_key=KEY, timeout=60, **options) as client:
        assert client.describe()["model"] == DESCRIBED["model"]
    with Client(url, **options) as client, pytest.raises(ServerError) as raised:
        client.score(images)
    assert (raised.value.status, raised.value.code) == (401, "unauthorized")
    assert isinstance(raised.value, pcir.PcirError)


def test_variables_set_up_a_server(limited, folder):
    assert limited.post("/v1/score", content=png(patch(0))).status_code == 200
    described = limited.get("/v1/model").json()
    assert (described["precision"], described["false_alarm_rate"]) == ("int8", 0.1)
    assert (folder / "limited-state").is_dir()
    assert (folder / "limited-audit.jsonl").read_text()
    assert not (folder / "limited-log").read_text().startswith("{")


def test_bad_requests_keep_their_error_codes(limited):
    def score(query="", **request):
        return limited.post(f"/v1/score?{query}", **request)

    image, multipart = png(patch(0)), {"Content-Type": "multipart/form-data; boundary=b"}
    assert_problem(score(content=b"no form", headers=multipart), 400, "malformed_body")
    assert_problem(limited.get("/v1/drift/unheard-of"), 404, "not_found")
    assert_problem(limited.put("/v1/score"), 405, "method_not_allowed")
    assert_problem(score(content=bytes(140_000)), 413, "too_many_bytes")
    assert_problem(score(files=form(*[image] * 5)), 413, "too_many_patches")
    assert_problem(score(content=png(np.zeros((65, 65, 3), np.uint8))), 413, "too_many_pixels")
    assert_problem(score("hospital=leiden", content=image), 422, "invalid_parameter")
    assert_problem(score(content=image[:200]), 422, "unreadable_image")


def test_a_stalled_upload_is_refused(limited):
    with unfinished_upload(limited, 10) as connection:
        reply = connection.getresponse()
        assert (reply.status, json.load(reply)["code"]) == (408, "slow_upload")


def test_a_full_queue_says_when_to_retry(limited):
    def refusal():
        with unfinished_upload(limited, 130_000):
            limited.get("/livez")  # Gives the upload time to be read.
            reply = limited.post("/v1/score", content=png(patch(0)))
        return reply.status_code == 429 and reply

    reply = eventually(refusal)
    assert_problem(reply, 429, "overloaded")
    assert reply.headers["Retry-After"].isdecimal()
    eventually(lambda: limited.post("/v1/score", content=png(patch(0))).is_success)


def test_a_running_job_holds_its_place_until_it_is_cancelled(limited, folder):
    (folder / "long.csv").write_text("path\n" + "patches/normal-0.png\n" * 50_000)
    job = limited.post("/v1/jobs", json={"path": "long.csv"}).json()
    assert_problem(limited.get(f"/v1/jobs/{job['id']}/results"), 409, "conflict")
    assert_problem(limited.post("/v1/jobs", json={"path": "long.csv"}), 429, "too_many_jobs")
    assert limited.delete(f"/v1/jobs/{job['id']}").json()["state"] == "cancelled"


def test_scoring_goes_on_without_the_state_store(folder):
    with socket.socket() as no_database:
        no_database.bind(("127.0.0.1", 0))  # It does not listen, so connections are refused.
        environment = {
            "PCIR_STATE": f"postgresql://pcir@127.0.0.1:{no_database.getsockname()[1]}/pcir",
            "PCIR_API_KEY_FILE": str(folder / "keys"),
            "PCIR_TLS_CERT": str(folder / "cert.pem"),
            "PCIR_TLS_KEY": str(folder / "key.pem"),
        }
        with serving(
            *(folder / "stateless-log", folder / "toy-fp32", "--allow-unauthenticated"),
            environment=environment,
            scheme="https",
            verify=ssl.create_default_context(cafile=folder / "cert.pem"),
        ) as http:
            assert_problem(http.get("/v1/drift"), 401, "unauthorized")
            http.headers["Authorization"] = f"Bearer {FILED_KEY}"
            answer = http.post("/v1/score", content=png(patch(0))).json()
            assert answer["results"][0]["status"] == "ok"
            assert answer["drift"]["state"] == "unavailable"
            assert_problem(http.get("/v1/drift"), 503, "state_unavailable")


def test_the_schema_lists_the_error_of_a_full_disk(http):
    responses = http.get("/openapi.json").json()["paths"]["/v1/jobs"]["post"]["responses"]
    assert "no_room" in responses["507"]["description"]
