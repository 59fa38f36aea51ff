"""All but scoring and drift: the schema, the page, the probes, and what must not be there."""

import inspect
import json
import re

import pytest

from pcir_cli.commands.serve import serve
from pcir_serving.schemas import ModelDescription
from pcir_serving.settings import Settings
from tests.serving.calls import answer, problem, samples


def test_the_model_is_what_inspect_prints(client, scorer):
    body = answer(client.get("/v1/model"))
    assert body == json.loads(json.dumps(scorer.describe()))
    ModelDescription.model_validate(body)
    assert samples(client, "pcir_model_info", model=scorer.bundle.model, runtime="cpu")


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
        "get /livez",
        "get /readyz",
        "get /metrics",
    }
    named = set(re.findall(r"#/components/schemas/([\w-]+)", response.text))
    assert (
        {"Result", "DriftReport", "ProblemDetails"} <= named <= {*schema["components"]["schemas"]}
    )
    error_types = {
        media_type
        for methods in schema["paths"].values()
        for operation in methods.values()
        for status, described in operation["responses"].items()
        if int(status) >= 400
        for media_type in described["content"]
    }
    assert error_types == {"application/problem+json"}


@pytest.mark.parametrize("path", ["/livez", "/readyz"])
def test_probes(client, path):
    assert client.get(path).status_code == 200


def test_the_page_loads_nothing_from_elsewhere(client):
    response = client.get("/")
    assert "<title>pcir</title>" in response.text
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert not re.search(r"""(src|href)=["']?(\w+:)?//""", response.text)


@pytest.mark.parametrize(
    "path", ["/docs", "/redoc", "/docs.json", "/schema.json", "/assets/", "/static_content/"]
)
def test_the_frameworks_own_pages_are_absent(client, path):
    problem(client.get(path), 404, "not_found")


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [("GET", "/v1/score", "POST"), ("PUT", "/v1/drift/a", "GET, DELETE"), ("POST", "/", "GET")],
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


def test_every_setting_is_an_option_with_the_same_default_and_variable():
    options = inspect.signature(serve).parameters
    assert options.keys() == Settings.model_fields.keys() - {"api_keys"}
    for name, option in options.items():
        assert option.annotation.__metadata__[0].envvar == f"PCIR_{name.upper()}"
        if name not in ("bundle", "state", "job_roots"):
            assert option.default == Settings.model_fields[name].default
