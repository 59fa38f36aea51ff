"""The alert rules and the dashboard, against promtool and a real Prometheus."""

import json
import re
import select
import sqlite3
import time
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import yaml

from pcir.data import open_data
from pcir.imaging.decode import read_image
from pcir.imaging.stain import restain
from pcir_serving.settings import MIB
from pcir_serving.state.store import FILE
from tests.deploy.programs import DEPLOY, ROOT, free_port, listening, run
from tests.serving.calls import (
    answer,
    begun_upload,
    ended,
    eventually,
    npy,
    post,
    post_form,
    serving,
    submit,
    zipped,
)
from tests.serving.lab import SITE, review, scan, with_verdicts, worklist

pytestmark = pytest.mark.system

ALERTS = (DEPLOY / "prometheus/alerts.yml").read_text()
RULES = [rule for group in yaml.safe_load(ALERTS)["groups"] for rule in group["rules"]]


def test_each_rule_passes_its_promtool_cases():
    files = list(Path(__file__).parent.glob("*_test.yml"))
    run("promtool", "test", "rules", *files)
    tests = [test for file in files for test in yaml.safe_load(file.read_text())["tests"]]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if "exp_alerts" in case}
    assert fired == {rule["alert"] for rule in RULES}


def test_each_rule_links_to_its_part_of_the_runbook():
    for rule in RULES:
        url = urlsplit(rule["annotations"]["runbook_url"])
        assert (url.scheme, url.fragment) == ("http", rule["alert"].lower())
        page = Path(f"docs{url.path}").with_suffix(".md")
        assert f"\n### {rule['alert']}\n" in (ROOT / page).read_text()


@pytest.fixture
def lab(toy_bundle, tmp_path):
    """A server whose model gives slides a verdict, and whose limits are easily reached."""
    limits = ["--max-request-mib=2", "--max-queue-mib=2", "--max-stall-seconds=6"]
    options = ["--state", tmp_path / "state", "--job-roots", tmp_path, *limits]
    keys = {"PCIR_API_KEYS": "admin,key role=monitor"}
    with serving(with_verdicts(toy_bundle, tmp_path), *options, env=keys) as (server, client):
        client.headers["Authorization"] = "Bearer admin"
        yield server, client


def hurried(rules):
    """The rules with seconds in place of their waits, and of the three days."""
    rules = re.sub(r"(for|interval): \d+[mh]", r"\1: 1s", rules).replace("3 * 86400", "3")
    return re.sub(r"\b3d\b", "8s", rules)


@pytest.fixture
def prometheus(lab, tmp_path):
    """With the deployed files, but for the target's address, and seconds in place of minutes."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    (scrape,) = config["scrape_configs"]
    scrape["static_configs"] = [{"targets": [f"127.0.0.1:{lab[1].base_url.port}"]}]
    scrape["authorization"]["credentials_file"] = str(tmp_path / "key")
    (tmp_path / "key").write_text("key\n")
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    (tmp_path / "alerts.yml").write_text(hurried(ALERTS))
    port = free_port()
    command = [
        "prometheus",
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with listening(command, port, "/-/ready", tmp_path / "log") as prometheus:
        yield prometheus


def has_data(prometheus, expression):
    found = answer(prometheus.get("/api/v1/query", params={"query": expression}))["data"]["result"]
    return np.isfinite([float(series["value"][1]) for series in found]).any()


def dashboard_queries():
    dashboard = json.loads((DEPLOY / "grafana/dashboards/pcir.json").read_text())
    site = dashboard["templating"]["list"][-1]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", site["query"]).groups()
    yield f'{metric}{{{label}="{SITE}"}}'
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            yield target["expr"].replace("$site", SITE).replace("$__rate_interval", "5m")


def test_the_server_fires_every_alert_and_gives_every_panel_data(
    lab, prometheus, synthetic_manifest, tmp_path
):
    (server, client), fired = lab, set()
    rows = list(open_data(synthetic_manifest))

    def patches(site, label):
        own = [read_image(row.image) for row in rows if (row.site, row.label) == (site, label)]
        return np.random.default_rng(0).permutation(np.resize(own, (256, *own[0].shape)))

    def send(patches, site=SITE, **query):
        return answer(post(client, npy(np.stack(patches)), site=site, **query))["drift"]["state"]

    def until(expression, provoke=lambda: None):
        """A rate needs a rise between two scrapes, so a fault is repeated until it shows."""

        def shows():
            provoke()
            time.sleep(0.3)
            return has_data(prometheus, expression)

        eventually(shows)

    def fires(*alerts, provoke=lambda: None):
        for alert in alerts:
            until(f'ALERTS{{alertname="Pcir{alert}", alertstate="firing"}}', provoke)
            fired.add(f"Pcir{alert}")

    def has_ended(alert):
        until(f'absent(ALERTS{{alertname="Pcir{alert}"}})')

    normal = patches(SITE, False)
    assert send(normal) == "stable"
    send(normal[:1], "closing")
    until('count_over_time(pcir_patches_total{site="closing"}[5m]) > 2')
    assert not has_data(prometheus, "ALERTS")

    for _ in range(4):
        send(normal, "closing")
    assert send(patches("synthetic-b", True), "synthetic-b") == "elevated"
    label = {"site": SITE, "label": False, "is_anomaly": True, "sampling": "random"}
    labels = [label | {"path": f"{n}.png", "slide": str(n)} for n in range(30)]
    answer(client.post("/v1/feedback", json={"labels": labels}))
    ended(client, submit(client, zipped({"a.txt": ""})), "failed")
    scan(tmp_path / "scans/lesion.tif", 2, has_lesion=True)
    (tmp_path / "scans/cut.svs").write_bytes((tmp_path / "scans/lesion.tif").read_bytes()[:999])
    ended(client, submit(client, path=tmp_path / "scans", site=SITE))
    fires("AnomalyRateElevated", "FalsePositivesAbovePromise", "JobFailed", "UnusableSlide")
    fires("FlaggedSlideUnreviewed", "SiteSilent")

    send([restain(patch, 0.6, 1.4) for patch in normal])
    send(np.full_like(normal, 255), "blank", slide="glass")
    send(normal[:64, :, :, ::-1], "swapped", slide="one")
    fires("AcquisitionDrift", "FeatureDrift", "BackgroundDrift")
    until('ALERTS{alertname="PcirUnusableSlide", site="swapped"}')
    fires("UnreadablePatches", provoke=lambda: post_form(client, [b"no image"], site="careless"))

    def overload():
        """Uploads stall until they time out, and the last fills the queue meanwhile."""
        with ExitStack() as stack:
            sizes = [1] * 5 + [2 * MIB - 10]
            stalled = [stack.enter_context(begun_upload(client, bytes(n), n + 1)) for n in sizes]
            while not select.select(stalled[-1:], [], [], 0.5)[0]:
                post(client, b"no image")

    fires("Overloaded", "HighLatency", provoke=overload)

    for expression in dashboard_queries():
        until(expression)
    for row in worklist(client):
        review(client, row, "anomalous")
    has_ended("FlaggedSlideUnreviewed")
    client.delete("/v1/drift/blank")
    has_ended("BackgroundDrift")

    with closing(sqlite3.connect(tmp_path / "state" / FILE)) as database:
        database.execute("BEGIN EXCLUSIVE")
        assert send(normal) == "unavailable"
        fires("StateUnavailable", "ServerErrors", provoke=lambda: client.get("/v1/drift"))
    server.process.terminate()
    fires("Down")
    assert fired == {rule["alert"] for rule in RULES}
