"""All but scoring and drift: the schema, the page, the probes, and what must not be there."""

import json
import re

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families

from pcir.imaging.decode import MAX_SIDE
from pcir_cli.main import app
from pcir_serving.api.app import ROUTES
from pcir_serving.errors import Problem
from pcir_serving.monitoring.metrics import CATALOGUE
from pcir_serving.settings import Settings
from tests.serving.calls import answer, encode, post, problem, samples


def test_the_model_is_what_inspect_prints(client, scorer):
    body = answer(client.get("/v1/model"))
    for scope in (body, *body["sites"].values()):
        assert scope.pop("heat_scale")["low"] == pytest.approx(scope["threshold"])
    assert body.pop("previous") is None
    assert body == json.loads(json.dumps(scorer.describe()))
    assert samples(
        client, "pcir_model_info", model=body["model"], revision=body["revision"], runtime="cpu"
    )


def test_the_schema_is_ours_and_whole(client):
    response = client.get("/openapi.json")
    schema = answer(response)
    routes = {f"{method} {path}" for path, methods in schema["paths"].items() for method in methods}
    assert routes >= {
        "post /v1/score",
        "get /v1/drift",
        "get /v1/drift/{site}",
        "delete /v1/drift/{site}",
        "get /v1/drift/{site}/history",
        "get /v1/model",
        "post /v1/model/reload",
        "post /v1/jobs",
        "get /v1/jobs",
        "get /v1/jobs/{id}",
        "delete /v1/jobs/{id}",
        "get /v1/jobs/{id}/results",
        "post /v1/model/rollback",
        "get /metrics",
    }
    named = set(re.findall(r"#/components/schemas/([\w-]+)", response.text))
    assert (
        {"Result", "DriftReport", "ProblemDetails"} <= named <= {*schema["components"]["schemas"]}
    )
    error_types = {
        media_type
        for path, methods in schema["paths"].items()
        if not path.startswith("/v2")
        for operation in methods.values()
        for status, described in operation["responses"].items()
        if status >= "4"
        for media_type in described["content"]
    }
    assert error_types == {"application/problem+json"}
    # A catch-all response would let any status pass the test of conformance.
    assert schema["paths"]["/v1/model"]["get"]["responses"].keys() == {"200", "401", "403"}


@pytest.mark.parametrize("path", ["/livez", "/healthz", "/readyz"])
def test_probes(client, path):
    assert client.get(path).status_code == 200


def test_the_page_loads_nothing_from_elsewhere(client):
    response = client.get("/")
    assert "<title>pcir</title>" in response.text
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert not re.search(r"""(src|href)=["']?(\w+:)?//""", response.text)


@pytest.mark.parametrize(
    "path", ["/redoc", "/docs.json", "/assets/", "/static_content/", "/v1/jobs/a%0Ab"]
)
def test_the_frameworks_own_pages_are_absent(client, path):
    problem(client.get(path), 404, "not_found")


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("GET", "/v1/score", "POST"),
        ("PUT", "/v1/drift/a", "DELETE, GET, HEAD"),
        ("POST", "/", "GET, HEAD"),
    ],
)
def test_a_wrong_method_is_told_the_right_ones(client, method, path, allowed):
    response = client.request(method, path)
    problem(response, 405, "method_not_allowed")
    assert response.headers["allow"] == allowed


def test_no_path_is_open_to_jobs_by_default(client, synthetic_manifest):
    refused = client.post("/v1/jobs", json={"path": str(synthetic_manifest)})
    assert "--job-roots" in problem(refused, 403, "forbidden")


def test_unknown_paths_add_no_series(client):
    def lines_after(names):
        for name in names:
            client.get(f"/{name}")
            client.get(f"/v1/drift/{name}")
        return len(client.get("/metrics").text.splitlines())

    lines_after(["first"])
    assert lines_after(["second"]) == lines_after(range(50))


def test_head_is_answered_wherever_get_is(client):
    paths = answer(client.get("/openapi.json"))["paths"]
    gets = [re.sub("{.*?}", "0", path) for path, methods in paths.items() if "get" in methods]
    for path in [*gets, "/", "/docs", "/openapi.json", "/schema.json"]:
        head, get = client.head(path), client.get(path)
        assert (head.status_code, head.content) == (get.status_code, b""), path
        assert head.headers["content-type"] == get.headers["content-type"]


def test_all_that_the_references_list_describes_itself(client, normals):
    answer(post(client, encode(normals[0])))
    families = text_string_to_metric_families(client.get("/metrics").text)
    given = {family.name + "_total" * (family.type == "counter") for family in families}
    ours = {name for name in given if name.startswith("pcir_") and not name.endswith("_created")}
    assert ours <= {metric.name for metric in CATALOGUE}
    assert all(route.description for route in ROUTES if route.roles)
    assert all(error.__doc__ for error in Problem.__subclasses__())
    assert all(field.description for field in Settings.model_fields.values())


def test_every_setting_but_the_secrets_is_an_option_and_a_variable():
    options = typer.main.get_command(app).commands["serve"].params
    settings = vars(Settings()).keys() - {"api_keys", "slide_key"}
    assert {option.envvar for option in options} == {f"PCIR_{name.upper()}" for name in settings}
    assert Settings().max_side == MAX_SIDE


def test_workers_read_the_same_settings_from_their_variables(monkeypatch, tmp_path):
    given = Settings.of(job_roots="a, b", api_keys="key", shadow="pcir:latest", max_job_mib="0.5")
    for name, value in given.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    assert Settings.of() == given
