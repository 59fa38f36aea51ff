"""The options of a training run, and where each value comes from."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pcir.errors import InputError
from pcir_training.detectors import DEFAULT_DETECTOR, registered
from pcir_training.presets import preset


class Options(BaseModel):
    """Those without a default here take the detector's, from its line in the registry."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    detector: str
    preset: str | None = None
    pcir_weight: Annotated[float, Field(ge=0)] | Literal["auto"]
    epochs: int = Field(ge=1)
    batch_size: int = Field(ge=4)
    optimizer: Literal["sgd", "adam", "adamw"]
    learning_rate: float = Field(gt=0)
    backbone: str = "resnet18"
    weights: Path | None = None
    input_size: int | None = Field(default=None, ge=32, le=1024)
    known_anomalies: int = Field(default=0, ge=0)
    max_patches: int | None = Field(default=None, ge=1)
    mpp: float | None = Field(default=None, ge=0.05, le=50)
    false_alarm_rate: float = Field(default=0.05, gt=0, lt=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    processes: int = Field(default=1, ge=1, le=64)
    workers: int | None = Field(default=None, ge=0, le=256)
    checkpoint_minutes: float = Field(default=2, ge=0)
    layout: str | None = None
    split: str | None = None


def resolve_options(given: Mapping[str, Any]) -> Options:
    """What the caller gave, over the `config` file, over the preset, over the detector's own."""
    chosen = {name: value for name, value in given.items() if value is not None}
    if config := chosen.pop("config", None):
        chosen = _read_config(Path(config)) | chosen
    if "preset" in chosen:
        chosen = preset(str(chosen["preset"])) | chosen
    detector = str(chosen.setdefault("detector", DEFAULT_DETECTOR))
    try:
        return Options.model_validate({**registered(detector).defaults, **chosen})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0]).replace("_", "-")
        if fault["type"] == "extra_forbidden":
            known = ", ".join(Options.model_fields).replace("_", "-")
            raise InputError(f'There is no option "{name}". Choose from: {known}.') from None
        cure = "Use a number from 0 up, or auto" if name == "pcir-weight" else fault["msg"]
        if name == "device":
            cure = "Use auto, cpu, cuda or cuda:N"
        raise InputError(f"--{name} is {fault['input']!r}. {cure}.") from None


def _read_config(path: Path) -> dict[str, Any]:
    """Values stay text, as flags are, so that YAML cannot take 010 for 8 or `on` for 1."""
    try:
        data = path.read_bytes()
        # JSON may be indented with tabs, which YAML forbids.
        text = data.decode(json.detect_encoding(data)).replace("\t", " ")
        root = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid YAML or JSON: {error}") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise InputError(f'{path} does not hold options. Write one a line, such as "epochs: 5".')
    options: dict[str, Any] = {}
    for key, value in root.value if root else []:
        name, where = str(key.value).replace("-", "_"), f"{path} line {key.start_mark.line + 1}"
        if name in options:
            raise InputError(f"{where}: {key.value} is given twice. Keep one.")
        if not isinstance(value, yaml.ScalarNode):
            raise InputError(f"{where}: {key.value} takes one value, not a list or a mapping.")
        if not value.tag.endswith(":null"):
            options[name] = value.value
    if "weights" in options:
        options["weights"] = path.parent / Path(options["weights"]).expanduser()
    return options
