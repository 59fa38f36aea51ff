"""The alert rules and the dashboard, against promtool and a real Prometheus."""

import json
import re
import time
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import yaml

from pcir.data import open_data
from pcir.imaging.decode import read_image
from pcir.imaging.stain import restain
from tests.deploy.programs import DEPLOY, ROOT, free_port, listening, run
from tests.serving.calls import PATIENCE, answer, drift, npy, post, post_form, serving

pytestmark = pytest.mark.system

SITE = "synthetic-a"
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
def client(toy_bundle):
    with serving(toy_bundle, env={"PCIR_API_KEYS": "key"}) as (_, client):
        client.headers["Authorization"] = "Bearer key"
        yield client


@pytest.fixture
def prometheus(client, tmp_path):
    """With the deployed files, but for the target's address, and seconds in place of minutes."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    (scrape,) = config["scrape_configs"]
    scrape["static_configs"] = [{"targets": [f"127.0.0.1:{client.base_url.port}"]}]
    scrape["authorization"]["credentials_file"] = str(tmp_path / "key")
    (tmp_path / "key").write_text("key\n")
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    (tmp_path / "alerts.yml").write_text(re.sub(r"(for|interval): \d+[mh]", r"\1: 2s", ALERTS))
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


def wait_for_data(prometheus, expression):
    """On a loaded machine a scrape may time out, which hides every series until the next."""
    deadline = time.monotonic() + PATIENCE
    while not has_data(prometheus, expression):
        assert time.monotonic() < deadline, f"no data from {expression}"
        time.sleep(0.2)


def dashboard_queries():
    dashboard = json.loads((DEPLOY / "grafana/dashboards/pcir.json").read_text())
    site = dashboard["templating"]["list"][-1]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", site["query"]).groups()
    yield f'{metric}{{{label}="{SITE}"}}'
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            yield target["expr"].replace("$site", SITE).replace("$__rate_interval", "5m")


def test_a_stain_shift_fires_its_alert_and_every_panel_has_data(
    client, prometheus, synthetic_manifest
):
    rows = [row for row in open_data(synthetic_manifest) if row.site == SITE and not row.label]
    patches = np.random.default_rng(0).permutation([read_image(row.image) for row in rows] * 2)
    alert = f'ALERTS{{alertname="PcirAcquisitionDrift", site="{SITE}"}}'

    def send(patches):
        answer(post(client, npy(np.stack(patches[:256])), site=SITE))
        answer(post_form(client, [b"no image"], site="careless"))
        assert post(client, b"no image").status_code == 422

    review = {"path": "a.png", "site": SITE, "label": False, "is_anomaly": False}
    client.post(
        "/v1/feedback", json={"labels": [review | {"sampling": "random"}]}
    ).raise_for_status()

    until = partial(wait_for_data, prometheus)
    send(patches)
    assert drift(client, SITE)["state"] == "stable"
    until(f'count_over_time(pcir_drift_state{{site="{SITE}", state="stable"}}[5m]) > 2')
    assert not has_data(prometheus, f"count_over_time({alert}[5m])")

    send([restain(patch, 0.6, 1.4) for patch in patches[:256]])
    until(alert.replace("}", ', alertstate="firing"}'))

    for expression in dashboard_queries():
        until(expression)
    for group in answer(prometheus.get("/api/v1/rules"))["data"]["groups"]:
        assert {rule["health"] for rule in group["rules"]} == {"ok"}, group
    # A misspelt metric or label would keep a rule quiet for ever, in good health.
    for selector in re.findall(r"\b(?:pcir_\w+|up)\b(?:\{.*?\})?", str([r["expr"] for r in RULES])):
        until(re.sub(r', code=~?".*?"', ', code!=""', selector))

    client.delete(f"/v1/drift/{SITE}")
    until(f"absent({alert})")
