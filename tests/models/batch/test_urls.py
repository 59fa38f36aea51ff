"""Against moto's S3 server, on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import time
import uuid

import fsspec
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from pcir import InputError, PcirError
from pcir.data import open_data
from pcir.data.urls import Url
from tests.models.batch.runs import interrupt, read_rows, run, write_manifest


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
            "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        arguments = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as server:
            try:
                wait_for(server, port)
                yield fsspec.filesystem("s3", use_listings_cache=False)
            finally:
                server.kill()


def wait_for(server, port):
    deadline = time.monotonic() + 180
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    pytest.fail("The S3 server did not start.")


@pytest.fixture
def folder(tmp_path, patches):
    """Six patches at two sites, and a manifest of them that also names a missing one."""
    root = tmp_path / "data"
    paths = [f"{site}/é {number}.png" for site in ("a", "b") for number in range(3)]
    for path, patch in zip(paths, patches, strict=False):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(patch, root / path)
    manifest = write_manifest(root / "m.csv", [*paths, "missing.png", "a/../b/é 0.png"])
    pq.write_table(pyarrow.csv.read_csv(manifest), root / "m.parquet")
    return root


@pytest.fixture
def bucket(s3, folder):
    url = f"s3://{uuid.uuid4().hex}"
    s3.mkdir(url)
    s3.put(str(folder), f"{url}/data", recursive=True)
    s3.pipe_file(f"{url}/data/a/", b"")
    return url


@pytest.mark.parametrize("data", ["", "m.csv", "m.parquet"])
def test_s3_gives_what_the_disk_gives(scorer, s3, bucket, folder, tmp_path, data):
    run(scorer, folder / data, tmp_path / "out.csv", heatmaps=tmp_path / "maps")
    run(scorer, f"{bucket}/data/{data}", f"{bucket}/out/out.csv", heatmaps=f"{bucket}/out/maps/")
    assert s3.cat_file(f"{bucket}/out/out.csv") == (tmp_path / "out.csv").read_bytes()
    maps = [f"maps/{file.name}" for file in sorted((tmp_path / "maps").iterdir())]
    written = [key.partition("/out/")[2] for key in s3.find(f"{bucket}/out")]
    assert written == [*maps, "out.csv", "out.csv.provenance.json"]


def test_a_local_manifest_or_data_itself_may_name_an_object(scorer, bucket, tmp_path):
    image = f"{bucket}/data/a/é 0.png"
    for data in (image, write_manifest(tmp_path / "urls.csv", [image])):
        run(scorer, data, tmp_path / "out.csv")
        [row] = read_rows(tmp_path / "out.csv")
        assert (row["path"], row["status"]) == (image, "ok")


def test_a_replaced_object_is_noticed_on_resuming(scorer, s3, bucket):
    data, out = f"{bucket}/data/m.csv", f"{bucket}/out.csv"
    interrupt(scorer, data, out, after=8)
    assert not s3.exists(out)
    assert run(scorer, data, out).resumed == 8
    interrupt(scorer, data, out, after=8)
    s3.pipe_file(f"{bucket}/data/a/é 0.png", b"no image")
    summary = run(scorer, data, out)
    assert (summary.resumed, summary.sites["synthetic-a"].rejected) == (0, 2)


def test_a_failing_store_stops_the_run_and_rejects_no_patch(scorer, s3, bucket, tmp_path):
    archived = f"{bucket}/data/a/é 0.png"
    s3.pipe_file(archived, s3.cat_file(archived), StorageClass="GLACIER")
    with pytest.raises(PcirError, match=r"é 0\.png: .*storage class"):
        run(scorer, f"{bucket}/data/m.csv", tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_missing_places_are_refused(scorer, s3, bucket, folder):
    with pytest.raises(InputError, match=r"nothing\.csv does not exist"):
        open_data(f"{bucket}/nothing.csv")
    with pytest.raises(InputError, match="s3://no-bucket cannot be written to"):
        run(scorer, folder, "s3://no-bucket/out.csv")
    assert not s3.exists("no-bucket")
    with pytest.raises(InputError, match="Protocol not known"):
        open_data("nonsense://data.csv")


def test_other_file_systems_work(scorer, folder, tmp_path):
    run(scorer, f"file://{folder}", tmp_path / "out.parquet")
    run(scorer, folder, "memory://results/out.parquet", work=tmp_path / "work")
    assert Url("memory://results/out.parquet").read() == (tmp_path / "out.parquet").read_bytes()
    assert len(Url("memory://results").entries()) == 2


def test_secrets_in_a_url_are_not_shown():
    assert str(Url("sftp://me:secret@host/a.csv")) == "sftp://me@host/a.csv"
    assert str(Url("https://host:8443/a.csv?signature=secret")) == "https://host:8443/a.csv"
