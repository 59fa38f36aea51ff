"""The Compose and Kubernetes files: their form, and their agreement with the image and server."""

import os
import shutil

import kubernetes_validate
import pytest
import yaml

from pcir_serving.settings import Settings
from tests.deploy.dockerfile import last, variables
from tests.deploy.programs import DEPLOY, run

pytestmark = pytest.mark.system

KUBERNETES = DEPLOY / "kubernetes"
OLDEST_KUBERNETES = "1.29"
SETTINGS = {f"PCIR_{name.upper()}" for name in vars(Settings())}


def read(path):
    return yaml.safe_load(path.read_text())


def test_compose_is_valid_and_its_parts_find_each_other(tmp_path):
    deploy = shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=lambda *_: ["secrets", ".env"])
    (deploy / "secrets").mkdir()
    for secret in ("api_keys", "monitor_key", "grafana_password"):
        (deploy / "secrets" / secret).write_text("secret")
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    environment = os.environ | {"PCIR_MODELS": str(tmp_path)}
    run(*compose, "--file", deploy / "compose.yaml", "config", "--quiet", env=environment)

    services = read(deploy / "compose.yaml")["services"]
    assert services["pcir"]["environment"].keys() <= SETTINGS
    for service in services.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        sources = [volume.partition(":")[0] for volume in service["volumes"]]
        assert all((deploy / source).is_dir() for source in sources if source.startswith("."))
    (scrape,) = read(deploy / "prometheus/prometheus.yml")["scrape_configs"]
    assert scrape["static_configs"] == [{"targets": [f"pcir:{last('cpu', 'EXPOSE')}"]}]
    [key] = services["prometheus"]["secrets"]  # Its own, which can do nothing but monitor.
    assert scrape["authorization"]["credentials_file"] == f"/run/secrets/{key}"
    [keys] = services["pcir"]["secrets"]
    assert services["pcir"]["environment"]["PCIR_API_KEY_FILE"] == f"/run/secrets/{keys}"


def test_compose_keeps_the_servers_temporary_files_out_of_its_memory():
    server = read(DEPLOY / "compose.yaml")["services"]["pcir"]
    assert "/tmp" in server["volumes"]
    assert "tmpfs" not in server


def checked(resources):
    """The server's container, once the resources are seen to be valid and to fit together."""
    by_kind = {}
    for resource in resources:
        kubernetes_validate.validate(resource, OLDEST_KUBERNETES, strict=True)
        by_kind[resource["kind"]] = resource["spec"]
    template = by_kind["Deployment"]["template"]
    pod, labels = template["spec"], template["metadata"]["labels"]
    (container,) = pod["containers"]
    monitor = read(KUBERNETES / "pod-monitor.yaml")["spec"]

    assert by_kind["Service"]["selector"] == labels
    for selecting in (by_kind["Deployment"], by_kind["PodDisruptionBudget"], monitor):
        assert selecting["selector"]["matchLabels"] == labels
    assert labels[monitor["jobLabel"]] == "pcir"
    assert pod["enableServiceLinks"] is False
    assert {variable["name"] for variable in container["env"]} <= SETTINGS
    assert {m["name"] for m in container["volumeMounts"]} == {v["name"] for v in pod["volumes"]}
    assert {"name": "tmp", "emptyDir": {}} in pod["volumes"]  # On disk, for copies of the bundle.
    assert "ephemeral-storage" in container["resources"]["requests"]

    target = container["image"].partition(":")[2]
    assert container["ports"][0]["containerPort"] == int(variables(target)["PCIR_PORT"])
    assert last(target, "USER") == "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])
    return container


def test_the_kubernetes_base():
    files = read(KUBERNETES / "base/kustomization.yaml")["resources"]
    text = "\n---\n".join((KUBERNETES / "base" / name).read_text() for name in files)
    assert checked(yaml.safe_load_all(text))["image"] == "pcir:cpu"


def test_the_job_that_prepares_the_jobs_volume_gives_it_to_the_servers_user():
    job = read(KUBERNETES / "prepare-jobs-volume.yaml")
    kubernetes_validate.validate(job, OLDEST_KUBERNETES, strict=True)
    pod = job["spec"]["template"]["spec"]
    server = read(KUBERNETES / "base/deployment.yaml")["spec"]["template"]["spec"]
    assert pod["containers"][0]["command"] == ["chown", last("cpu", "USER"), "/jobs"]
    assert pod["volumes"][0] in server["volumes"]


@pytest.mark.skipif(not shutil.which("kustomize"), reason="kustomize is not on PATH")
def test_the_kubernetes_gpu_variant():
    container = checked(yaml.safe_load_all(run("kustomize", "build", KUBERNETES / "gpu")))
    assert container["image"] == "pcir:cuda"
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
