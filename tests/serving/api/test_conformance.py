"""Requests made up from our own schema, valid and not. Each answer must be one that it lists."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.serving.calls import encode, in_thread, long_archive, post, rows_of, samples, submit

pytestmark = pytest.mark.system

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "ignored_auth",
)


def test_no_request_gets_a_5xx_a_hang_or_an_unlisted_answer(toy_bundle, normals, tmp_path):
    (tmp_path / "root").mkdir()
    with in_thread(toy_bundle, job_roots=[tmp_path / "root"], api_keys="key") as (server, client):
        client.headers["Authorization"] = "Bearer key"
        post(client, encode(normals[0]))  # So that the lists have something in them.
        rows_of(client, submit(client, long_archive(normals[0], 2)))
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            "--header=Authorization: Bearer key",
            f"--checks={','.join(CHECKS)}",
            "--phases=coverage,fuzzing",
            "--seed=0",
            "--generation-database=none",
            "--max-examples=30",
            "--request-timeout=60",
            "--suppress-health-check=all",
        ]
        done = subprocess.run(
            command,
            cwd=tmp_path,
            env={"NO_PROXY": "*"},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        counted = samples(client, "pcir_requests_total")
        assert sum(sample.value for sample in counted) > 300
        assert not [sample for sample in counted if sample.labels["code"].startswith("5")]
        assert "Traceback" not in server.log()
