"""Named keys with roles, and what the audit log says of them."""

import json
import re

import numpy as np
import pytest

from pcir import InputError
from pcir.imaging.stain import restain
from pcir_serving.access import Access
from pcir_serving.api.app import ROUTES
from pcir_serving.settings import Settings
from tests.serving.calls import answer, encode, in_thread, npy, post, problem

KEYS = """\ufeff# Who may do what\r
k-score role=score name=scanner\r
k-review\tNAME="Breast team"  Role=Review  # Since March.

k-monitor role=monitor
k-admin
"""
ROLES = ("score", "review", "monitor", "admin")


def as_(role):
    return {"Authorization": f"Bearer k-{role}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roles")
    (folder / "keys").write_text(KEYS, newline="")
    return folder


@pytest.fixture(scope="module")
def client(toy_bundle, folder):
    with in_thread(toy_bundle, api_key_file=folder / "keys", audit_log=folder / "a") as (_, client):
        yield client


def allowed(client, method, path):
    replies = {role: client.request(method, path, headers=as_(role)) for role in ROLES}
    refused = {role for role, reply in replies.items() if f"has the role {role}" in reply.text}
    assert {replies[role].status_code for role in refused} <= {403}
    return " ".join(role for role in ROLES if role not in refused)


@pytest.mark.parametrize(
    ("call", "roles"),
    [
        ("POST /v1/score", "score review admin"),
        ("POST /score", "score review admin"),
        ("POST /v2/models/pcir/versions/0/infer", "score review admin"),
        ("POST /v1/jobs", "score review admin"),
        ("POST /v1/feedback", "review admin"),
        ("GET /v1/worklist", "score review admin"),
        ("POST /v1/worklist/0/review", "review admin"),
        ("GET /metrics", "monitor admin"),
        ("GET /v1/model", "score review monitor admin"),
        ("POST /v1/model/reload", "admin"),
        ("POST /v1/model/rollback", "admin"),
        ("POST /v1/shadow/switch", "admin"),
        ("DELETE /v1/drift/a", "admin"),
    ],
)
def test_what_each_role_may_do(client, call, roles):
    assert allowed(client, *call.split()) == roles


def test_monitor_reads_drift_and_changes_nothing(client):
    answer(client.get("/v1/drift", headers=as_("monitor")))
    for route in ROUTES:
        if route.method != "GET":
            path = re.sub("{.*?}", "0", route.path)
            assert client.request(route.method, path, headers=as_("monitor")).status_code == 403


def test_a_caller_is_told_who_it_is(client):
    def whoami(role):
        return answer(client.get("/v1/whoami", headers=as_(role)))

    assert whoami("review") == {"name": "Breast team", "role": "review", "has_key": True}
    assert re.fullmatch("key-[0-9a-f]{8}", whoami("admin")["name"])
    assert "scanner" in problem(client.get("/metrics", headers=as_("score")), 403, "forbidden")


def test_the_audit_log_names_the_key_and_the_slide(client, folder, normals):
    answer(post(client, encode(normals[0]), as_("score"), site="a", slide="031", patient="p7"))
    answer(client.post("/v1/model/reload", headers=as_("admin")))
    assert client.delete("/v1/drift/a", headers=as_("admin")).status_code == 204
    text = (folder / "a").read_text()
    verdict, reload, reset = map(json.loads, text.splitlines()[-3:])
    wanted = {"event": "verdict", "key": "scanner", "slide": "031", "patient": "p7"}
    assert verdict.items() >= wanted.items()
    assert (reload["event"], reset["event"], reset["site"]) == ("reload", "reset", "a")
    assert reload["key"] == reset["key"] != "scanner"
    assert "k-" not in text


def test_only_reviewers_are_told_the_ids_in_drift(toy_bundle, folder, normals, tmp_path):
    faded = npy(np.stack([restain(patch, 0.5, 1.5) for patch in normals[:8]] * 32))
    keyed, site = {"api_key_file": folder / "keys", "state": tmp_path}, "synthetic-a"
    paths = "drift", f"drift/{site}", f"slides?site={site}", f"slides?site={site}&patient=Vos"

    def check(client):
        for role in ("monitor", "review"):
            for path in paths:
                text = client.get(f"/v1/{path}", headers=as_(role)).text
                assert "unusable" in text
                assert ("Vos" in text, "HE.tif" in text) == (role == "review",) * 2
        reply = post(client, encode(normals[0]), as_("score"), site=site, slide="own")
        assert answer(reply)["drift"]["state"] == "drift"
        assert not re.search("Vos|HE.tif", reply.text)

    with in_thread(toy_bundle, keep_slide_ids=True, **keyed) as (_, client):
        answer(post(client, faded, as_("admin"), site=site, slide="HE.tif", patient="Vos"))
        check(client)
    with in_thread(toy_bundle, **keyed) as (_, client):  # The ids are still in the state.
        check(client)


@pytest.mark.parametrize(
    "line",
    [
        "hunter2 score",
        "hunter2 rol=score",
        "hunter2 role=scorer",
        "hunter2 role=",
        "hunter2 role=score role=admin",
        "hunter2 name=Breast team",
        "hunter2 name=O'Brien",
        "hunter2,role=score",
        "role=score name=hunter2",
        "k-first role=score",
    ],
)
def test_a_mistyped_line_never_makes_an_admin_and_is_not_quoted(tmp_path, line):
    (tmp_path / "keys").write_text(f"k-first\n{line}\n")
    with pytest.raises(InputError, match="keys line 2") as raised:
        Access(Settings(api_key_file=tmp_path / "keys"))
    assert "hunter2" not in str(raised.value)
