"""Pretrained networks from timm, cut down to the stages that a detector reads."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

# First, because it switches the hub's telemetry off before timm imports the hub.
from pcir_training.nn import encoders  # isort: skip

import timm
import torch
from timm.layers.mlp import SwiGLUPacked
from torch import Tensor, nn
from torch.nn.functional import interpolate

from pcir.errors import InputError, PcirError
from pcir_training.nn.encoders import Encoder, StateDict

MAX_BYTES = 2_000_000_000  # An ONNX graph is one protocol buffer, which holds 2 GiB.
MAX_BLOCKS = 32  # Of a transformer, so that the first two stages of a ViT-g stay under that.

_HEADS = ("fc.", "head.", "classifier.", "norm.", "fc_norm.")  # After the last stage, so unused.
_LEARNT = (".weight", ".gamma")  # Files also hold buffers that timm now computes.
# A config.json or a bundle may shape the network, but not make timm load a file.
_NOT_FROM_FILES = {*inspect.signature(timm.create_model).parameters, "img_size", "num_classes"}


class Standardise(nn.Module):
    """Resizes and normalises images between 0 and 1 as a network's pretraining did."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], side: int | None) -> None:
        super().__init__()
        self.side = side
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Resize if the network needs it, and apply its mean and standard deviation."""
        if self.side and self.side != images.shape[-1]:
            images = interpolate(images, (self.side, self.side), mode="bilinear")
        return (images - self.mean) / self.std


class Trunk(nn.Module):
    """Maps images between 0 and 1 to one N×C×h×w feature map for each stage."""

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
        """Give each chosen stage's map, channels first."""
        maps = self.network(self.standardise(images))
        channels_last = getattr(self.network, "output_fmt", None) == "NHWC"  # As in Swin.
        return [stage.permute(0, 3, 1, 2) if channels_last else stage for stage in maps]


@dataclass(frozen=True)
class Backbone:
    """A pretrained network that detectors take their trunks from."""

    name: str  # A timm architecture, a repository on the Hugging Face hub, or a copy of one.
    side: int
    weights: Path | None = None  # A file or folder, in place of the weights that `name` stands for.
    restoring: bool = False  # Load no weights, because a bundle's are about to replace them.
    recorded: Encoder | None = None  # What that bundle says of the network, from format 2 on.

    @cached_property
    def encoder(self) -> Encoder:
        """How the network is built and fed."""
        architecture = encoders.timm_name(self.name)
        if self.restoring:
            released = encoders.PUBLISHED.get(self.name, Encoder(architecture or self.name))
            return self.recorded or released
        if architecture and not self.weights:
            return Encoder(architecture, colour=architecture.startswith("vit_"))
        encoder = encoders.describe(self.name, self._file)
        with self._blaming_the_file():
            if isinstance(_outline(encoder), timm.models.VisionTransformer):
                encoder = encoders.with_transformer_build(encoder, self._state)
                _outline(encoder)  # timm asserts that the weights' sizes suit the architecture.
        return encoder

    @property
    def wants_colour(self) -> bool:
        """Whether it should see colour. Pathology encoders have never seen grey tissue."""
        return self.encoder.colour

    def trunk(self, stages: Sequence[int], *, pretrained: bool = True) -> Trunk:
        """Build the network up to these stages: strides 4 to 32, or a transformer's quarters."""
        config: Any = timm.models.get_pretrained_cfg(self.encoder.architecture)
        arguments, side = self._arguments(stages, config.fixed_input_size)
        size = sum(weight.nbytes for weight in _outline(self.encoder, **arguments).parameters())
        if size > MAX_BYTES:
            raise InputError(
                f"Up to its stage {max(stages)}, {self.name} has {size / 1e9:.1f} GB of weights, "
                "and a graph holds 2 GB. Use the default detector, or a smaller --backbone."
            )
        if pretrained and not self.restoring:
            with self._blaming_the_file():
                _check_names(_outline(self.encoder), self._state)
                source = {"state_dict": dict(self._state), "custom_load": False}
                loading = {"pretrained": True, "pretrained_cfg_overlay": source, "num_classes": 0}
                network = _create(self.encoder, **loading, **arguments)
        else:
            network = _create(self.encoder, **arguments)
        mean, std = self.encoder.mean or config.mean, self.encoder.std or config.std
        return Trunk(Standardise(mean, std, side), network)

    def blank_trunk(self, stages: Sequence[int]) -> Trunk:
        """Build a trunk to train from scratch, initialised as in the detectors' papers."""
        trunk = self.trunk(stages, pretrained=False)
        # timm starts each residual branch at zero. Only the strided shortcuts are then left, which
        # skip most of the image, and a short run is over before the branches have grown.
        for module in trunk.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_parameters()
        return trunk

    def require_resnet(self, detector: str) -> None:
        """Refuse any other family of network on behalf of `detector`."""
        if not isinstance(_outline(self.encoder), timm.models.ResNet):
            raise InputError(
                f"{detector} needs a ResNet, and the backbone {self.name} is not one. Choose "
                "resnet18, resnet34, resnet50 or wide_resnet50_2."
            )

    @cached_property
    def _file(self) -> Path:
        return encoders.find_weights(self.name, self.weights)

    @cached_property
    def _state(self) -> StateDict:
        return encoders.read_weights(self._file)

    def _arguments(self, stages: Sequence[int], fixed: bool) -> tuple[dict[str, Any], int | None]:
        features = getattr(_outline(self.encoder), "feature_info", [])
        if not (strides := [stage["reduction"] for stage in features]):
            raise InputError(f"The backbone {self.name} has no feature maps. Choose another.")
        if len(set(strides)) > 1:
            nearest = [min(strides, key=lambda s: abs(s - 2 ** (stage + 1))) for stage in stages]
            indices = [len(strides) - 1 - strides[::-1].index(stride) for stride in nearest]
            cell = max(strides) if fixed else None
        else:
            indices = [max(min(len(strides), MAX_BLOCKS) * stage // 4 - 1, 0) for stage in stages]
            cell = strides[0]
        arguments: dict[str, Any] = {"features_only": True, "out_indices": indices}
        side = cell and -(-self.side // cell) * cell  # Transformers take whole cells only.
        if fixed:
            arguments["img_size"] = side
        return arguments, side

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except PcirError:
            raise
        except Exception as error:  # timm, torch and safetensors each raise their own kinds.
            cause = " ".join(str(error).split())[:200] or "its layers have other sizes."
            raise InputError(
                f"{self._file} does not hold weights for {self.name}: {cause}"
            ) from error


def _create(encoder: Encoder, **arguments: Any) -> nn.Module:
    own = {name: value for name, value in encoder.arguments.items() if name not in _NOT_FROM_FILES}
    if encoder.swiglu:
        own |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    return timm.create_model(encoder.architecture, **own | arguments)


def _outline(encoder: Encoder, **arguments: Any) -> nn.Module:
    """Build the network with no memory behind its weights."""
    with torch.device("meta"):
        return _create(encoder, **arguments)


def _check_names(network: nn.Module, stored: StateDict) -> None:
    """Refuse what timm lets pass: missing weights stay random, and surplus ones are dropped."""
    # Each of timm's families has a function that converts the names in its authors' files.
    if convert := getattr(inspect.getmodule(network), "checkpoint_filter_fn", None):
        stored = convert(dict(stored), network)
    own = [name for name in network.state_dict() if not name.startswith(_HEADS)]
    for name in own:
        if name not in stored and not name.endswith("num_batches_tracked"):
            raise ValueError(f"it lacks {name}, which would be left with random weights.")
    parts = {name.partition(".")[0] for name in own}
    for name in sorted(stored.keys() - own):
        if name == "reg_token" or (name.partition(".")[0] in parts and name.endswith(_LEARNT)):
            raise ValueError(f"it has {name}, so --backbone should name another architecture.")
