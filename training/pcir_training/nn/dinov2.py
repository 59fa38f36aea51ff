"""DINOv2 as transformers saves it, which is how Meta and several pathology encoders publish it."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

DINOV2 = {
    f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")
}

_TIMM_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention.query": "attn.qkv",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


def from_transformers(file: Path) -> dict[str, Tensor] | None:
    """The file's weights under timm's names, or None if it is of another kind."""
    if file.suffix != ".safetensors":
        return None
    with safe_open(file, "pt") as stored:
        names = stored.keys()
        if "embeddings.cls_token" not in names:
            return None
        weights = {}
        for name in names:
            if ".key." in name or ".value." in name or "mask_token" in name:
                continue
            # timm has one matrix for the three.
            parts = ("query", "key", "value") if ".query." in name else ("query",)
            tensor = torch.cat([stored.get_tensor(name.replace("query", part)) for part in parts])
            for theirs, ours in _TIMM_NAMES.items():
                name = name.replace(theirs, ours)
            weights[name] = tensor
        return weights
