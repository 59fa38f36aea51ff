"""Pathology encoders, as tiny random networks of the same builds in the hub's layouts."""

import json
from dataclasses import asdict

import pytest
import safetensors.torch
import timm
import torch
from torch import nn
from torch.nn.functional import layer_norm, linear, scaled_dot_product_attention, silu

import pcir
from pcir.bundle import open_bundle
from pcir.errors import InputError
from pcir_training import train
from pcir_training.export.onnx import WholeScorer
from pcir_training.export.restore import restore_detector
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.encoders import PUBLISHED, Encoder

SIDE, WIDTH, DEPTH, HEADS = 112, 24, 4, 2
TINY = {"embed_dim": WIDTH, "depth": DEPTH, "num_heads": HEADS, "img_size": SIDE}
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STATED = {"image_mean": [0.7] * 3, "image_std": [0.1] * 3}
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
IMAGES = torch.rand(2, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))

# The architecture, what its config.json says, what only its model card says, and its file.
TIMM_BUILDS = {
    "bioptimus/H-optimus-0": ("vit_giant_patch14_reg4_dinov2", {}, {}, "pytorch_model.bin"),
    "paige-ai/Virchow": (
        "vit_huge_patch14_224",
        {"init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": "", "dynamic_img_size": True},
        SWIGLU,
        "model.safetensors",
    ),
    "MahmoodLab/UNI": ("vit_large_patch16_224", {}, {"init_values": 1e-5}, "pytorch_model.bin"),
    "MahmoodLab/UNI2-h": (
        "vit_giant_patch14_224",
        {},
        SWIGLU
        | {"init_values": 1e-5, "mlp_ratio": 5.33334, "no_embed_class": True, "reg_tokens": 8},
        "pytorch_model.bin",
    ),
}
NORMALISATIONS = {
    "bioptimus/H-optimus-0": ((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)),
    "paige-ai/Virchow": IMAGENET,
    "MahmoodLab/UNI": IMAGENET,
    "MahmoodLab/UNI2-h": IMAGENET,
    "kaiko-ai/midnight": ((0.5,) * 3, (0.5,) * 3),
}


def write_timm_repository(name, folder):
    """Return the network's map after half its blocks, as a function of normalised images."""
    architecture, stated, unstated, file = TIMM_BUILDS[name]
    network = timm.create_model(architecture, num_classes=0, **TINY, **stated, **unstated).eval()
    for weight in network.parameters():
        nn.init.normal_(weight, std=0.2)
    save = safetensors.torch.save_file if file.endswith("safetensors") else torch.save
    save(network.state_dict(), folder / file)
    config = {"architecture": architecture, "model_args": TINY | stated, "pretrained_cfg": {}}
    (folder / "config.json").write_text(json.dumps(config))
    return lambda images: network.forward_intermediates(images, [1], intermediates_only=True)[0]


def write_transformers_repository(folder):
    """The same, for DINOv2 with SwiGLU under transformers' names, computed without timm."""
    cells, hidden = SIDE // 14, 64
    shapes = {
        "norm1": (WIDTH,),
        **{f"attention.attention.{part}": (WIDTH, WIDTH) for part in ("query", "key", "value")},
        "attention.output.dense": (WIDTH, WIDTH),
        "norm2": (WIDTH,),
        "mlp.weights_in": (2 * hidden, WIDTH),
        "mlp.weights_out": (WIDTH, hidden),
    }
    layers = {f"encoder.layer.{n}.{k}": shape for n in range(DEPTH) for k, shape in shapes.items()}
    layers |= {"layernorm": (WIDTH,), "embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14)}
    sizes = {f"{name}.weight": shape for name, shape in layers.items()}
    sizes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    sizes |= {
        f"encoder.layer.{n}.layer_scale{k}.lambda1": (WIDTH,) for n in range(DEPTH) for k in (1, 2)
    }
    sizes |= {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.mask_token": (1, WIDTH)}
    sizes["embeddings.position_embeddings"] = (1, cells**2 + 1, WIDTH)
    state = {name: 0.2 * torch.randn(shape) for name, shape in sizes.items()}
    safetensors.torch.save_file(state, folder / "model.safetensors")
    config = {"model_type": "dinov2", "use_swiglu_ffn": True, "patch_size": 14}
    config |= {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": HEADS}
    (folder / "config.json").write_text(json.dumps(config))

    def of(name):
        return state[f"{name}.weight"], state[f"{name}.bias"]

    def half_way(images):
        x = torch.conv2d(images, *of("embeddings.patch_embeddings.projection"), 14).flatten(2).mT
        x = torch.cat([state["embeddings.cls_token"].expand(len(x), -1, -1), x], dim=1)
        x = x + state["embeddings.position_embeddings"]
        for block in ("encoder.layer.0", "encoder.layer.1"):
            y = layer_norm(x, [WIDTH], *of(f"{block}.norm1"), 1e-6)
            parts = (f"{block}.attention.attention.{part}" for part in ("query", "key", "value"))
            heads = (linear(y, *of(p)).unflatten(2, (HEADS, -1)).transpose(1, 2) for p in parts)
            y = scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            y = linear(y, *of(f"{block}.attention.output.dense"))
            x = x + state[f"{block}.layer_scale1.lambda1"] * y
            y = layer_norm(x, [WIDTH], *of(f"{block}.norm2"), 1e-6)
            gate, y = linear(y, *of(f"{block}.mlp.weights_in")).chunk(2, dim=-1)
            y = linear(silu(gate) * y, *of(f"{block}.mlp.weights_out"))
            x = x + state[f"{block}.layer_scale2.lambda1"] * y
        return x[:, 1:].mT.unflatten(2, (cells, cells))

    return half_way


def write_repository(name, folder):
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    if name in TIMM_BUILDS:
        return write_timm_repository(name, folder)
    return write_transformers_repository(folder)


def assert_gives(backbone, half_way, mean, std):
    normalised = (IMAGES - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    found = backbone.trunk([2]).eval()(IMAGES)[0]
    torch.testing.assert_close(found, half_way(normalised), rtol=1e-3, atol=1e-3)
    assert backbone.wants_colour


@pytest.mark.parametrize("name", NORMALISATIONS)
@pytest.mark.parametrize("way", ["name", "hf-hub", "folder", "name and folder", "architecture"])
def test_an_encoder_gives_its_own_features(name, way, tmp_path, monkeypatch):
    cached = tmp_path / f"models--{name.replace('/', '--')}"
    folder = {
        "folder": tmp_path / name.partition("/")[2],
        "name and folder": tmp_path / "renamed",
    }.get(way, cached / "snapshots" / "abc")
    half_way = write_repository(name, folder)
    (cached / "refs").mkdir(parents=True)
    (cached / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    backbone = {
        "name": Backbone(name, SIDE),
        "hf-hub": Backbone(f"hf-hub:{name}", SIDE),
        "folder": Backbone(str(folder), SIDE),
        "name and folder": Backbone(name, SIDE, folder),
        "architecture": Backbone(PUBLISHED[name].architecture, SIDE, folder),
    }[way]
    assert_gives(backbone, half_way, *NORMALISATIONS[name])


def test_an_unknown_encoder_is_normalised_as_its_files_say_or_is_refused(tmp_path):
    half_way = write_repository("kaiko-ai/midnight", folder := tmp_path / "ours")
    for backbone in (
        Backbone(str(folder), SIDE),
        Backbone("vit_giant_patch14_dinov2", SIDE, folder),
    ):
        with pytest.raises(InputError, match=r"Nothing says how .* preprocessor_config\.json"):
            backbone.trunk([2])

    (folder / "preprocessor_config.json").write_text(json.dumps(STATED))
    assert_gives(Backbone(str(folder), SIDE), half_way, *STATED.values())


def test_a_file_with_layer_scale_loads_under_its_architectures_name(tmp_path):
    network = timm.create_model("vit_tiny_patch16_224", init_values=0.3)
    torch.save(network.state_dict(), file := tmp_path / "uni.bin")
    backbone = Backbone("vit_tiny_patch16_224.augreg_in21k", 32, file)
    loaded = backbone.trunk([2]).state_dict()
    assert loaded["network.model.blocks.0.ls1.gamma"].unique().tolist() == pytest.approx([0.3])
    assert (backbone.wants_colour, Backbone("resnet18", 32).wants_colour) == (True, False)


def test_weights_of_another_width_are_explained(tmp_path):
    sizes = {"blocks.0.mlp.fc1.weight": (8192, 1536), "blocks.0.mlp.fc2.weight": (1, 4096)}
    torch.save(
        {name: torch.zeros(1).expand(size) for name, size in sizes.items()}, tmp_path / "w.bin"
    )
    with pytest.raises(InputError, match=r"w\.bin does not hold weights for vit_giant\S+: \w+"):
        Backbone("vit_giant_patch14_224.untrained", 32, tmp_path / "w.bin").trunk([2])


@pytest.mark.parametrize("lost", ["blocks.1.attn.qkv.weight", "blocks.1.ls2.gamma", "pos_embed"])
def test_an_encoder_that_would_keep_random_weights_is_refused(tmp_path, lost):
    write_repository("paige-ai/Virchow", folder := tmp_path / "Virchow")
    state = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    state[f"encoder.{lost}"] = state.pop(lost)
    safetensors.torch.save_file(state, folder / "model.safetensors")
    with pytest.raises(InputError, match=f"lacks {lost}, which would be left with random weights"):
        Backbone(str(folder), SIDE).trunk([2])


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors or pytorch_model.bin"),
        ("model.safetensors", "version https://git-lfs", "does not hold weights"),
        ("config.json", None, "config.json is missing"),
        ("config.json", "[1", "not a JSON object"),
        ("config.json", '{"model_type": "clip"}', "neither a timm model nor DINOv2"),
    ],
)
def test_a_broken_copy_is_explained(tmp_path, file, text, message):
    write_repository("paige-ai/Virchow", folder := tmp_path / "copy")
    (folder / "preprocessor_config.json").write_text(json.dumps(STATED))
    (folder / file).unlink() if text is None else (folder / file).write_text(text)
    with pytest.raises(InputError, match=message):
        Backbone(str(folder), SIDE).trunk([2])


def test_only_the_stages_of_a_giant_that_fit_in_a_graph_are_built():
    giant = Backbone("bioptimus/H-optimus-0", 224, restoring=True)
    with torch.device("meta"):
        assert giant.trunk([1, 2]).channels == [1536, 1536]
    with pytest.raises(InputError, match=r"3\.6 GB of weights, and a graph holds 2 GB"):
        giant.trunk([4])


def test_a_record_cannot_make_timm_read_a_file():
    recorded = Encoder("resnet18", {"checkpoint_path": "absent.pth", "pretrained": True})
    assert Backbone("x", 32, restoring=True, recorded=recorded).trunk([1]).channels == [64]


def test_a_bundle_holds_its_encoder_and_needs_the_folder_no_more(tmp_path, synthetic_manifest):
    write_repository("kaiko-ai/midnight", folder := tmp_path / "midnight")
    expected = json.loads(json.dumps(asdict(Backbone(str(folder), 32).encoder)))
    named = f"local-dir:{folder}"
    small = {"input_size": 32, "max_patches": 64, "pcir_weight": 0, "device": "cpu"}
    bundle = open_bundle(train(synthetic_manifest, tmp_path / "out", backbone=named, **small))
    folder.rename(tmp_path / "gone")
    options = bundle.metadata.options
    assert (options["backbone"], options["encoder"]) == ("midnight", expected)
    pixels = (255 * IMAGES[:, :, :32, :32]).permute(0, 2, 3, 1).byte().contiguous()
    runtime = pcir.load(bundle.path, force=True).runtime
    served = runtime.run(pixels.numpy()).score
    with torch.no_grad():
        restored = WholeScorer(restore_detector(bundle))(pixels)[0]
    assert restored.tolist() == pytest.approx(served, rel=1e-3, abs=1e-3)
