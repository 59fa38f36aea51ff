"""A keyless server answers only its own pages and host names."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from pcir import InputError
from pcir_serving.access import Access
from pcir_serving.errors import Forbidden
from pcir_serving.settings import Settings
from tests.serving.calls import PATIENCE, answer, encode, in_thread, metric, problem, samples

LOOPBACK = Settings(allowed_hosts=("PCIR.example", "https://lab.example:8443/"))
BEYOND = Settings(host="0.0.0.0", allow_unauthenticated=True)
OWN = "127.0.0.1:3000"
CHROMIUM = [
    "--disable-gpu",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.mark.parametrize(
    ("settings", "host", "origin", "is_allowed"),
    [
        (LOOPBACK, OWN, None, True),
        (LOOPBACK, OWN, f"http://{OWN}", True),
        (LOOPBACK, "LocalHost:8080", "http://localhost:8080", True),
        (LOOPBACK, "[::1]:3000", "http://[::1]:3000", True),
        (LOOPBACK, "pcir.example:443", "https://pcir.example", True),
        (LOOPBACK, OWN, "https://pcir.example", True),
        (LOOPBACK, "lab.example", "https://lab.example:8443", True),
        (LOOPBACK, OWN, "https://pcir.example:444", False),
        (LOOPBACK, OWN, "http://127.0.0.1:3001", False),
        (LOOPBACK, OWN, "http://localhost:3000", False),
        (LOOPBACK, OWN, "null", False),
        (LOOPBACK, OWN, "http://[", False),
        (LOOPBACK, "other.example", None, False),
        (LOOPBACK, "other.example", "http://other.example", False),
        (LOOPBACK, "localhost.other.example", None, False),
        (LOOPBACK, "127.0.0.1.other.example", None, False),
        (LOOPBACK, "other.example@localhost", None, False),
        (Settings(allow_unauthenticated=True), "other.example", None, False),
        (BEYOND, "pcir:3000", None, True),
        (BEYOND, "pcir:3000", "http://pcir:3000", True),
        (BEYOND, "pcir:3000", "http://other.example", False),
        (Settings(api_keys="key"), "other.example", "http://elsewhere.example", True),
    ],
)
def test_the_host_and_the_origin(settings, host, origin, is_allowed):
    headers = {"host": host} | ({"origin": origin} if origin else {})
    check = partial(Access(settings).check_source, headers, "127.0.0.1")
    if is_allowed:
        check()
    else:
        with pytest.raises(Forbidden, match="--allowed-hosts"):
            check()


@pytest.mark.parametrize("entry", ["*", "*.example", "a.example/pcir", "a:port"])
def test_an_allowed_host_must_be_one(entry):
    with pytest.raises(InputError, match="--allowed-hosts"):
        Access(Settings(allowed_hosts=(entry,)))


@pytest.mark.parametrize("header", [{"Host": "other.example"}, {"Origin": "http://other.example"}])
def test_every_route_but_the_probes_is_guarded(client, header):
    paths = answer(client.get("/openapi.json"))["paths"]
    calls = [(method, path) for path, methods in paths.items() for method in methods]
    calls += [
        ("get", "/livez"),
        ("get", "/"),
        ("head", "/docs"),
        ("post", "/score"),
        ("options", "/absent"),
    ]
    opened = {
        path
        for method, path in calls
        if client.request(method, path, headers=header).status_code != 403
    }
    assert opened == {"/livez", "/v2/health/live", "/v2/health/ready"}
    problem(client.get("/v1/model", headers=header), 403, "forbidden")


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM
        )
        expect.set_options(timeout=1000 * PATIENCE)
        yield browser.new_page()


@pytest.fixture
def other_site(tmp_path):
    (tmp_path / "index.html").write_text("<title>Another site</title>")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.mark.system
def test_in_chromium_only_the_servers_own_page_can_use_it(toy_bundle, normals, page, other_site):
    use = """async ([url, image, mode]) => {
        const body = new Uint8Array(image);
        await fetch(`${url}/v1/score`, {method: "POST", mode, body});
        await fetch(`${url}/v1/model/reload`, {method: "POST", mode});
        await fetch(`${url}/v1/drift`, {mode});
    }"""

    def statuses():
        counted = samples(client, "pcir_requests_total")
        used = [each for each in counted if each.labels["route"].startswith(("/v1", "other"))]
        return {each.labels["code"] for each in used}

    image = list(encode(normals[0]))
    with in_thread(toy_bundle) as (server, client):
        page.goto(other_site)
        page.evaluate(use, [server.url, image, "no-cors"])
        assert metric(client, "pcir_rejections_total", reason="forbidden") == 3
        assert page.goto(server.url.replace("127.0.0.1", "rebound.test")).status == 403
        page.evaluate(use, ["", image, "cors"])
        assert statuses() == {"403"}
        assert metric(client, "pcir_patches_total") == 0

        page.goto(other_site)
        with page.expect_navigation() as followed:
            page.evaluate("url => { location = url; }", f"{server.url}/docs")
        assert followed.value.status == 200
        page.evaluate(use, ["", image, "cors"])
        assert metric(client, "pcir_patches_total") == 1


@pytest.mark.system
def test_the_api_docs_work_with_a_key_and_no_outside_asset(toy_bundle, page):
    asked, faults = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    with in_thread(toy_bundle, api_keys="key") as (server, _):
        page.goto(f"{server.url}/docs")
        page.get_by_label("API key").fill("key")
        page.keyboard.press("Enter")
        route = page.locator("#operations-default-model")
        route.locator(".opblock-summary-control").click()
        route.get_by_role("button", name="Try it out").click()
        route.get_by_role("button", name="Execute").click()
        expect(route.locator(".live-responses-table")).to_contain_text('"detector": "toy"')
    assert not faults
    assert all(url.startswith((server.url, "data:")) for url in asked)
