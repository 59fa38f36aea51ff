"""Pretrained networks from timm, cut down to the stages that a detector reads."""

import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read on import.

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from torch import Tensor, nn
from torch.nn.functional import interpolate

from pcir.errors import InputError, PcirError
from pcir_training.nn.dinov2 import DINOV2, from_transformers

log = logging.getLogger(__name__)

_HUB_FILE = "model.safetensors"
_HEADS = ("fc.", "head.", "classifier.")  # Never used, so a file may have any or none.
_LEARNT = (".weight", ".gamma")  # Files also hold buffers that timm now computes.


class Standardise(nn.Module):
    """From images between 0 and 1 to what a network was pretrained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: Any, side: int | None) -> None:
        super().__init__()
        self.side = side
        self.register_buffer("mean", torch.tensor(config.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(config.std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        if self.side and self.side != images.shape[-1]:
            images = interpolate(images, (self.side, self.side), mode="bilinear")
        return (images - self.mean) / self.std


class Trunk(nn.Module):
    """Images from 0 to 1 in, one N×C×h×w map for each stage out."""

    def __init__(self, standardise: Standardise, network: Any) -> None:
        super().__init__()
        self.standardise = standardise
        self.network = network
        self.channels: list[int] = network.feature_info.channels()
        self.layers: list[str] = network.feature_info.module_name()

    def take_grey(self) -> None:
        """From now on, take one standardised channel as if it were all three."""
        stem = getattr(self.network, "conv1", None)
        channels = 3
        if type(stem) is nn.Conv2d and stem.groups == 1:  # The same sums, for a third of the work.
            stem.weight = nn.Parameter(stem.weight.sum(dim=1, keepdim=True))
            stem.in_channels = channels = 1
        self.standardise.mean = torch.zeros(channels, 1, 1)
        self.standardise.std = torch.ones(channels, 1, 1)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.network(self.standardise(images))
        channels_last = getattr(self.network, "output_fmt", None) == "NHWC"  # As in Swin.
        return [stage.permute(0, 3, 1, 2) if channels_last else stage for stage in maps]


@dataclass(frozen=True)
class Backbone:
    """A timm architecture, its weights and the input size.

    Attributes:
        restoring: Load no weights, because a bundle's are about to replace them.
    """

    name: str
    side: int
    weights: Path | None = None
    restoring: bool = False

    @property
    def architecture(self) -> str:
        return DINOV2.get(self.name) or self.name.removeprefix("timm/")

    def trunk(self, stages: Sequence[int], *, pretrained: bool = True) -> Trunk:
        """Stages 1 to 4 are a ResNet's: strides 4 to 32, or the quarters of a transformer."""
        config = self._config()
        repository = self.name if self.name in DINOV2 else config.hf_hub_id
        arguments, side = self._arguments(stages)
        if pretrained and not self.restoring:
            network = self._load(self.weights or _download(repository), arguments)
        else:
            network = timm.create_model(self.architecture, **arguments)
        return Trunk(Standardise(config, side), network)

    def blank_trunk(self, stages: Sequence[int]) -> Trunk:
        """Random weights to train from scratch, started as the detectors' papers start them."""
        trunk = self.trunk(stages, pretrained=False)
        # timm starts each residual branch at zero. Only the strided shortcuts are then left, which
        # skip most of the image, and a short run is over before the branches have grown.
        for module in trunk.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_parameters()
        return trunk

    def require_resnet(self, detector: str) -> None:
        if not isinstance(self._outline(), timm.models.ResNet):
            raise InputError(
                f"{detector} needs a ResNet, and the backbone {self.name} is not one. Choose "
                "resnet18, resnet34, resnet50 or wide_resnet50_2."
            )

    def _outline(self) -> Any:
        """The whole network, with no memory behind its weights."""
        self._config()  # Refuses an unknown name.
        with torch.device("meta"):
            return timm.create_model(self.architecture)

    def _config(self) -> Any:
        try:
            config = timm.models.get_pretrained_cfg(self.architecture)
        except RuntimeError:
            config = None
        if config is None:
            raise InputError(
                f'timm has no backbone "{self.name}". Name an architecture, such as resnet18, '
                "resnet50 or facebook/dinov2-small, and give your own weights with --weights."
            )
        return config

    def _arguments(self, stages: Sequence[int]) -> tuple[dict[str, Any], int | None]:
        strides = [stage["reduction"] for stage in getattr(self._outline(), "feature_info", [])]
        if not strides:
            raise InputError(f"The backbone {self.name} has no feature maps. Choose another.")
        if len(set(strides)) > 1:
            nearest = [min(strides, key=lambda s: abs(s - 2 ** (stage + 1))) for stage in stages]
            indices = [len(strides) - 1 - strides[::-1].index(stride) for stride in nearest]
            cell = max(strides) if self._config().fixed_input_size else None
        else:
            indices = [max(len(strides) * stage // 4 - 1, 0) for stage in stages]
            cell = strides[0]
        arguments: dict[str, Any] = {"features_only": True, "out_indices": indices}
        side = cell and -(-self.side // cell) * cell  # Transformers take whole cells only.
        if self._config().fixed_input_size:
            arguments["img_size"] = side
        return arguments, side

    def _load(self, file: Path, arguments: dict[str, Any]) -> nn.Module:
        if not file.is_file():
            raise InputError(f"--weights {file}: there is no such file.")
        with torch.random.fork_rng(devices=[]):
            blank = timm.create_model(self.architecture, num_classes=0, **arguments)
        try:
            converted = from_transformers(file)
            self._check_for_surplus(
                converted or timm.models.load_state_dict(str(file), weights_only=True)
            )
            source = {"state_dict": converted} if converted else {"file": str(file)}
            network = timm.create_model(
                self.architecture,
                pretrained=True,
                pretrained_cfg_overlay={**source, "custom_load": False},
                num_classes=0,
                **arguments,
            )
        except Exception as error:  # timm, torch and safetensors each raise their own kinds.
            cause = str(error).strip().partition("\n")[0][:200]
            raise InputError(f"{file} does not hold weights for {self.name}: {cause}") from error
        # timm lets missing weights pass, which would leave a random network without a word.
        for (name, loaded), initial in zip(
            network.named_parameters(), blank.parameters(), strict=True
        ):
            if loaded.ndim > 1 and loaded.any() and torch.equal(loaded, initial):
                raise InputError(f"{file} does not hold weights for {self.name}: it lacks {name}.")
        return network

    def _check_for_surplus(self, stored: Collection[str]) -> None:
        """timm drops what it has no place for, and resnet34 has every weight of resnet18."""
        names = (name for name, _ in self._outline().named_parameters())
        own = {name for name in names if not name.startswith(_HEADS)}
        if not own.issubset(stored):
            return  # Under other names, which timm may know how to convert.
        parts = {name.partition(".")[0] for name in own}
        for name in sorted(set(stored) - own):
            if name.partition(".")[0] in parts and name.endswith(_LEARNT):
                raise ValueError(f"it has {name}, so --backbone should name another architecture.")


def _download(repository: str | None) -> Path:
    if not repository:
        raise InputError("This backbone has no published weights. Give some with --weights FILE.")
    if isinstance(cached := try_to_load_from_cache(repository, _HUB_FILE), str):
        return Path(cached)
    log.warning("Downloading the backbone's weights, %s, from huggingface.co.", repository)
    try:
        return Path(hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # The hub's client raises several unrelated kinds when offline.
        raise PcirError(
            f"The weights of {repository} could not be downloaded ({type(error).__name__}). On a "
            f"connected machine, fetch https://huggingface.co/{repository}/resolve/main/"
            f"{_HUB_FILE}, bring it here, and add --weights {_HUB_FILE}."
        ) from error
