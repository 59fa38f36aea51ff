"""The Open Inference Protocol, through its clients and against its published schema."""

import json
import subprocess
import sys
import zipfile

import jsonschema
import numpy as np
import pytest
import tritonclient.http as triton
from open_inference.openapi import BadRequestError, InferenceRequest
from open_inference.openapi.client import OpenInferenceClient
from tritonclient.utils import InferenceServerException

from tests.serving.calls import PATIENCE, answer, drift, metric, npy, post

INFER = "/v2/models/pcir/infer"
OUTPUTS = ("score", "p_value", "is_anomaly", "status")


@pytest.fixture
def connected(client):
    address = f"{client.base_url.host}:{client.base_url.port}"
    with triton.InferenceServerClient(address, network_timeout=PATIENCE) as connected:
        yield connected


@pytest.fixture
def pixels(normals):
    return np.stack([*normals[:3], np.full_like(normals[0], 255)])


def tensor(pixels, binary=True):
    given = triton.InferInput("pixels", list(pixels.shape), "UINT8")
    return [given.set_data_from_numpy(pixels, binary_data=binary)]


def test_triton_reads_health_and_metadata(connected, scorer):
    assert connected.is_server_live()
    assert connected.is_server_ready()
    assert connected.is_model_ready("pcir", scorer.bundle.revision)
    assert not connected.is_model_ready("other")
    assert not connected.is_model_ready("pcir", "another-revision")
    assert connected.get_server_metadata()["extensions"][0] == "binary_tensor_data"
    outputs = connected.get_model_metadata("pcir")["outputs"]
    assert tuple(output["name"] for output in outputs) == OUTPUTS
    config = connected.get_model_config("pcir")
    assert config["input"] == [
        {"name": "pixels", "data_type": "TYPE_UINT8", "dims": [-1, -1, -1, 3]}
    ]
    assert (config["max_batch_size"], config["output"][-1]["data_type"]) == (0, "TYPE_STRING")


@pytest.mark.parametrize(
    ("binary", "compression"), [(True, None), (False, None), (True, "gzip"), (False, "deflate")]
)
def test_triton_gets_what_v1_gives(connected, client, pixels, binary, compression):
    site = f"triton-{binary}-{compression}".lower()
    reply = connected.infer(
        "pcir",
        tensor(pixels, binary),
        outputs=[triton.InferRequestedOutput(name, binary_data=binary) for name in OUTPUTS],
        request_id="case-1",
        parameters={"site": site, "slide": 31},
        request_compression_algorithm=compression,
    )
    expected = answer(post(client, npy(pixels)))
    for name in OUTPUTS:
        got = [v.decode() if isinstance(v, bytes) else v for v in reply.as_numpy(name).tolist()]
        assert got == pytest.approx([result[name] for result in expected["results"]])
    response = reply.get_response()
    assert (response["id"], response["model_version"]) == ("case-1", expected["revision"])
    assert drift(client, site)["patches"] == 3
    assert metric(client, "pcir_patches_total", site=site) == 4


def test_triton_gets_every_output_by_default_and_the_cause_of_an_error(connected, pixels):
    reply = connected.infer("pcir", tensor(pixels))
    assert [reply.as_numpy(name).shape for name in OUTPUTS] == [(4,)] * 4
    with pytest.raises(InferenceServerException, match="height × width × 3"):
        connected.infer("pcir", tensor(pixels.transpose(0, 3, 1, 2)))


def test_the_protocols_own_client_accepts_every_answer(client, scorer, pixels):
    generated = OpenInferenceClient(base_url=str(client.base_url), httpx_client=client)
    generated.check_server_liveness()
    generated.check_server_readiness()
    generated.check_model_readiness("pcir")
    assert generated.read_server_metadata().name == "pcir"
    [version] = generated.read_model_metadata("pcir").versions
    small = pixels[:1, :32, :32]
    given = {"name": "pixels", "datatype": "UINT8", "shape": small.shape, "data": small.tolist()}
    reply = generated.model_version_infer("pcir", version, request=InferenceRequest(inputs=[given]))
    assert reply.outputs[0].data.__root__ == pytest.approx([scorer.score(small)[0].score])
    with pytest.raises(BadRequestError):
        generated.model_infer("pcir", request=InferenceRequest(inputs=[given | {"name": "x"}]))


@pytest.fixture
def published(tmp_path):
    """The schema as MLServer ships it. Its pins conflict with ours, so it is not installed."""
    download = ["download", "--quiet", "--no-deps", "--dest", tmp_path, "mlserver==1.7.1"]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        return json.loads(wheel.read("mlserver/rest/openapi/dataplane.json"))


@pytest.mark.system
def test_answers_and_errors_follow_the_published_schema(client, scorer, pixels, published):
    draft = jsonschema.Draft4Validator
    types = draft.TYPE_CHECKER.redefine("bytes", lambda *_: False)  # No JSON value is of it.
    validator = jsonschema.validators.extend(draft, type_checker=types)
    good = request(shape=pixels.shape, data=pixels.tolist())

    def check(route, status, body=None, name="pcir"):
        method = "post" if body else "get"
        path = route.format(model_name=name, model_version=scorer.bundle.revision)
        response = client.request(method, path, content=body)
        assert response.status_code == status, path
        if content := published["paths"][route][method]["responses"][str(status)].get("content"):
            schema = content[response.headers["content-type"]]["schema"]
            validator({"components": published["components"], **schema}).validate(response.json())

    for route in ("/v2", "/v2/health/live", "/v2/health/ready"):
        check(route, 200)
    for model in ("/v2/models/{model_name}", "/v2/models/{model_name}/versions/{model_version}"):
        check(model, 200)
        check(model, 404, name="other")
        check(f"{model}/ready", 200)
        check(f"{model}/infer", 200, good)
        check(f"{model}/infer", 400, request(datatype="FP32"))
        check(f"{model}/infer", 404, good, name="other")


def request(*, outputs=None, parameters=None, size=None, **changes):
    given = {"name": "pixels", "datatype": "UINT8", "shape": [1, 1, 1, 3], "data": [1, 2, 3]}
    if size is not None:
        given |= {"data": None, "parameters": {"binary_data_size": size}}
    body = {"inputs": [given | changes], "outputs": outputs, "parameters": parameters}
    return json.dumps(body).encode()


@pytest.mark.parametrize(
    ("text", "binary", "status", "cause"),
    [
        (b"{", b"", 400, "not valid JSON"),
        (b"[" * 5000, b"", 400, "not valid JSON"),
        (request(datatype="FP32"), b"", 400, "UINT8"),
        (request(name="image"), b"", 400, "pixels"),
        (request(data=[1, 2]), b"", 400, "2 values"),
        (request(data=None), b"", 400, "0 values"),
        (request(data=[1, 2, 256]), b"", 400, "0 to 255"),
        (request(data=[1, 2, 0.5]), b"", 400, "0 to 255"),
        (request(data=[1, 2, "3"]), b"", 400, "0 to 255"),
        (request(data=[[[[1]], [[2]], [[3]]]]), b"", 400, "nested"),
        (request(shape=[10**9, 10**9, 10**9, 3]), b"", 400, "3 values"),
        (request(shape=[-1, 1, -1, 3]), b"", 400, "shape"),
        (request(parameters={"sight": "a"}), b"", 400, "sight"),
        (request(site="a"), b"", 400, 'beside "inputs"'),
        (request()[:-1] + b', "site": "a"}', b"", 400, 'beside "inputs"'),
        (request().replace(b'"data"', b'"parameters": {"site": "a"}, "data"'), b"", 400, "beside"),
        (request(outputs=[{"name": "score", "parameters": {"site": "a"}}]), b"", 400, "beside"),
        (request(parameters={"site": None}), b"", 400, "valid string"),
        (request(parameters=dict.fromkeys(range(10**5))), b"", 400, "at most 16"),
        (request(parameters={"heatmap": True}), b"", 400, "/v1/score"),
        (request(outputs=[{"name": "logits"}]), b"", 400, "p_value"),
        (request(size=3), b"ab", 400, "2 bytes"),
        (request(), b"abc", 400, "binary_data_size"),
        (request(size=3075, shape=[1025, 1, 1, 3]), bytes(3075), 413, "1024 patches"),
        (request(size=12291, shape=[1, 1, 4097, 3]), bytes(12291), 413, "4096"),
        (b"[" + b"0," * 2**22, b"", 413, "binary data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_the_protocols_own_error(client, text, binary, status, cause):
    headers = {"Inference-Header-Content-Length": str(len(text))} if binary else {}
    response = client.post(INFER, content=text + binary, headers=headers)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    [(key, message)] = response.json().items()
    assert key == "error"
    assert cause in message


@pytest.mark.parametrize("length", ["-1", "0", "x", "99999"])
def test_a_wrong_header_length_is_refused(client, length):
    headers = {"Inference-Header-Content-Length": length}
    assert length in client.post(INFER, content=request(), headers=headers).json()["error"]


def test_other_refusals_have_the_protocols_form_too(client):
    replies = [
        client.get("/v2/absent"),
        client.get(INFER),
        client.get("/v2", headers={"Host": "a"}),
    ]
    assert [reply.status_code for reply in replies] == [404, 405, 403]
    assert all(reply.json().keys() == {"error"} for reply in replies)
