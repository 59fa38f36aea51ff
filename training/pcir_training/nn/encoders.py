"""Finds a pretrained encoder by name or folder, and works out how timm should build it."""

import json
import logging
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read on import.

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from torch import Tensor

from pcir.errors import InputError, PcirError

log = logging.getLogger(__name__)

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
CONFIG_FILES = ("config.json", "preprocessor_config.json")

StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class Encoder:
    """All that is needed to build a network again without its files. A bundle records it."""

    architecture: str  # A name in timm's registry, which `arguments` adjust.
    arguments: dict[str, Any] = field(default_factory=dict)
    swiglu: bool = False  # A vision transformer's feed-forward layers are packed SwiGLU.
    mean: tuple[float, ...] | None = None  # Of its pretraining images. None is the architecture's.
    std: tuple[float, ...] | None = None
    colour: bool = False  # Detectors that usually discard colour should keep it.


_IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

# The normalisations are the model cards', which a repository's config.json need not state.
PUBLISHED = {
    "bioptimus/H-optimus-0": Encoder(
        "vit_giant_patch14_reg4_dinov2",
        mean=(0.707223, 0.578729, 0.703617),
        std=(0.211883, 0.230117, 0.177517),
    ),
    "paige-ai/Virchow": Encoder("vit_huge_patch14_224", **_IMAGENET),
    "kaiko-ai/midnight": Encoder("vit_giant_patch14_dinov2", mean=(0.5,) * 3, std=(0.5,) * 3),
    "MahmoodLab/UNI": Encoder("vit_large_patch16_224", **_IMAGENET),
    # Its config.json names an architecture, and only its model card says how it differs.
    "MahmoodLab/UNI2-h": Encoder(
        "vit_giant_patch14_224",
        {"embed_dim": 1536, "depth": 24, "num_heads": 24, "no_embed_class": True, "reg_tokens": 8},
        **_IMAGENET,
    ),
    **{
        f"facebook/dinov2-{size}": Encoder(f"vit_{size}_patch14_dinov2", **_IMAGENET)
        for size in ("small", "base", "large")
    },
}

# DINOv2's weights, from their names in transformers to those in timm.
_TIMM_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention.query": "attn.qkv",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "mlp.weights_in": "mlp.fc1",
    "mlp.weights_out": "mlp.fc2",
    "layernorm": "norm",
}
_TIMM_ARGUMENTS = {
    "hidden_size": "embed_dim",
    "num_hidden_layers": "depth",
    "num_attention_heads": "num_heads",
    "patch_size": "patch_size",
    "qkv_bias": "qkv_bias",
}


def plain_name(backbone: str) -> str:
    """Return the name without the prefix that timm puts before a repository."""
    return backbone.removeprefix("hf-hub:").removeprefix("hf_hub:")


def timm_name(backbone: str) -> str | None:
    """Return the architecture, with any tag for its weights, if timm itself has this backbone."""
    name = plain_name(backbone).removeprefix("timm/")
    try:
        return name if timm.models.get_pretrained_cfg(name) else None
    except RuntimeError:  # An unknown tag.
        return None


def find_weights(backbone: str, given: Path | None) -> Path:
    """Return the file of weights: `given`, the one in the backbone's folder, or a download."""
    name, architecture = plain_name(backbone), timm_name(backbone)
    is_folder = not architecture and Path(name).expanduser().is_dir()
    if not (architecture or is_folder or name in PUBLISHED or name != backbone):
        raise InputError(
            f'timm has no backbone "{backbone}", and it is not a folder. Name an architecture '
            f"such as resnet18, one of {', '.join(PUBLISHED)}, or hf-hub:OWNER/NAME."
        )
    if given and not given.is_dir():
        if not given.is_file():
            raise InputError(f"--weights {given}: there is no such file.")
        return given
    if given or is_folder:
        folder = given or Path(name).expanduser()
        if file := next(filter(Path.is_file, (folder / file for file in WEIGHT_FILES)), None):
            return file
        raise InputError(f"{folder} has no {' or '.join(WEIGHT_FILES)}. Copy the whole repository.")
    if not architecture:
        return _download(name, CONFIG_FILES)
    if not (repository := getattr(timm.models.get_pretrained_cfg(architecture), "hf_hub_id", None)):
        raise InputError(f"{backbone} has no published weights. Give some with --weights FILE.")
    return _download(repository, ())


def read_weights(file: Path) -> StateDict:
    """Read a file's tensors under timm's names, without running any code that it holds."""
    state: StateDict = timm.models.load_state_dict(str(file), weights_only=True)
    if "embeddings.cls_token" not in state:
        return state
    renamed = {}
    for name, tensor in state.items():
        if ".query." in name:  # timm has one matrix for the three.
            parts = ("query", "key", "value")
            tensor = torch.cat([state[name.replace("query", part)] for part in parts])
        elif ".key." in name or ".value." in name or "mask_token" in name:
            continue
        for theirs, ours in _TIMM_NAMES.items():
            name = name.replace(theirs, ours)
        renamed[name] = tensor
    return renamed


def describe(backbone: str, file: Path) -> Encoder:
    """Describe the encoder whose weights are in `file`, by its name and the files beside it."""
    name, architecture = plain_name(backbone), timm_name(backbone)
    config, preprocessor = (_read_json(file.with_name(each)) for each in CONFIG_FILES)
    # A copy of a repository is recognised by its name, in the hub's cache too.
    folders = (part.rpartition("--")[2] for part in file.absolute().parts[-4:-1])
    names = {Path(name).name, file.stem, *folders}
    matches = (
        encoder
        for key, encoder in PUBLISHED.items()
        if Path(key).name in names and architecture in (None, encoder.architecture)
    )
    published = PUBLISHED.get(name) or next(matches, None)

    if config.get("model_type") == "dinov2":
        sizes = {ours: config[key] for key, ours in _TIMM_ARGUMENTS.items() if key in config}
        encoder = Encoder("vit_base_patch14_dinov2", sizes)
    elif architecture and not published:
        encoder = Encoder(architecture)
    elif timm_name(str(config.get("architecture"))):
        arguments = (published.arguments if published else {}) | config.get("model_args", {})
        encoder = Encoder(config["architecture"], arguments)
    elif published:
        encoder = published
    else:
        raise InputError(
            f"{file.with_name('config.json')} is missing, or describes neither a timm model nor "
            "DINOv2. Name the architecture with --backbone, and give the file with --weights."
        )
    colour = not architecture or architecture.startswith("vit_")
    stated = asdict(published) if published else config.get("pretrained_cfg", config)
    stated = {key.removeprefix("image_"): value for key, value in preprocessor.items()} | stated
    mean, std = stated.get("mean"), stated.get("std")
    if mean and std:
        return replace(encoder, mean=tuple(mean), std=tuple(std), colour=colour)
    # Nearly every convolutional network takes ImageNet's, and a tag declares its own.
    if colour and "." not in encoder.architecture:
        raise InputError(
            f"Nothing says how the input of {file} is normalised. Name its encoder with --backbone "
            f"({', '.join(PUBLISHED)}, or a timm ARCHITECTURE.TAG), or put a "
            "preprocessor_config.json with image_mean and image_std beside it."
        )
    return replace(encoder, colour=colour)


def with_transformer_build(encoder: Encoder, state: StateDict) -> Encoder:
    """Add what only a vision transformer's weights show: LayerScale, and its feed-forward kind."""
    first, second = (state.get(f"blocks.0.mlp.fc{number}.weight") for number in (1, 2))
    if first is None or second is None:
        return encoder
    hidden, width = first.shape
    arguments = {"mlp_ratio": (hidden + 0.5) / width}  # timm rounds the product down.
    if "blocks.0.ls1.gamma" in state:
        arguments["init_values"] = 1e-5
    swiglu = hidden == 2 * second.shape[1]
    return replace(encoder, arguments=encoder.arguments | arguments, swiglu=swiglu)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is not a JSON object. Copy it again.") from error


def _download(repository: str, companions: tuple[str, ...]) -> Path:
    for name in WEIGHT_FILES:
        if isinstance(cached := try_to_load_from_cache(repository, name), str):
            return Path(cached)
    log.warning("Downloading the backbone's weights, %s, from huggingface.co.", repository)
    try:
        for name in (*companions, *WEIGHT_FILES):
            try:
                file = Path(hf_hub_download(repository, name))
            except RemoteEntryNotFoundError:
                continue
            if name in WEIGHT_FILES:
                return file
    except Exception as error:  # The hub's client raises several unrelated kinds when offline.
        url, first = f"https://huggingface.co/{repository}", WEIGHT_FILES[0]
        whole = f"accept any terms at {url}, run `hf download {repository} --local-dir FOLDER`"
        how, what = (
            (whole, "FOLDER") if companions else (f"fetch {url}/resolve/main/{first}", first)
        )
        raise PcirError(
            f"The weights of {repository} could not be downloaded ({type(error).__name__}). On a "
            f"connected machine, {how}, bring it here, and add --weights {what}."
        ) from error
    raise InputError(f"{repository} has no {' or '.join(WEIGHT_FILES)}. Give --weights FILE.")
