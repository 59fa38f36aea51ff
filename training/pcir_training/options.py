"""The options of a training run, its presets, and the reading of a config file."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pcir.data import Declared
from pcir.errors import InputError
from pcir.storage import file_digest
from pcir_training.detectors import DEFAULT_DETECTOR, registered

MAX_CONFIG_BYTES = 64 * 1024
MIN_SHARE = 4  # Patches of a batch in each process: two from each site.
WEIGHT_GRID = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0)  # The PCIR weights that the paper sweeps.


def _plain_folder(backbone: object) -> str:
    """Accept a folder as a `Path`, and with timm's prefix."""
    return str(backbone).removeprefix("local-dir:")


class Options(BaseModel):
    """A run's options. The detector's line in the registry gives or overrides their defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    detector: str
    preset: str | None = None
    name: str | None = Field(default=None, min_length=1, max_length=100)
    tissue: str | None = Field(default=None, min_length=1, max_length=200)
    intended_use: str | None = Field(default=None, min_length=1, max_length=2000)
    pcir_weight: Annotated[float, Field(ge=0)] | Literal["auto"]
    epochs: int = Field(ge=1)
    min_steps: int = Field(default=0, ge=0)
    batch_size: int = Field(ge=MIN_SHARE)
    optimizer: Literal["sgd", "adam", "adamw"]
    learning_rate: float = Field(gt=0)
    norm_rate_factor: float = Field(default=1, gt=0)
    schedule: Literal["constant", "cosine"] = "constant"
    auroc_checks: int = Field(default=0, ge=0)
    backbone: Annotated[str, BeforeValidator(_plain_folder)] = "resnet18"
    weights: Path | None = None
    input_size: int | None = Field(default=None, ge=32, le=1024)
    known_anomalies: int | None = Field(default=None, ge=0)  # None is all of them.
    max_patches: int | None = Field(default=None, ge=1)
    keep_patches: int = Field(default=0, ge=0)
    mpp: float | None = Field(default=None, ge=0.05, le=50)
    tile_size: int = Field(default=96, ge=32, le=1024)
    icc: Literal["ignore", "srgb"] = "ignore"
    false_alarm_rate: float = Field(default=0.05, gt=0, lt=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    processes: int = Field(default=1, ge=1, le=64)
    workers: int | None = Field(default=None, ge=0, le=256)
    checkpoint_minutes: float = Field(default=2, ge=0)
    layout: str | None = None
    split: str | None = None
    normal: str | list[str] | None = None
    columns: str | dict[str, str] | None = None
    encoding: str | None = None
    all_normal: bool = False
    # These belong to one run on one machine, so no bundle or checkpoint records them.
    slide_folder: Path | None = Field(default=None, exclude=True)
    annotations: Path | None = Field(default=None, exclude=True)
    force: bool = Field(default=False, exclude=True)

    def declared(self) -> Declared:
        """Return the options that say how to read DATA."""
        return Declared(**{field.name: getattr(self, field.name) for field in fields(Declared)})

    def weights_digest(self) -> str | None:
        """Hash the weights that are given as a file or a folder. A download has no digest."""
        path = self.weights or Path(self.backbone).expanduser()
        if self.weights and path.is_file():
            files = [path]
        else:
            files = sorted(f for f in path.glob("*") if f.suffix in (".safetensors", ".bin"))
        return "".join(map(file_digest, files)) or None


# Table 7 of the paper (Carvalho et al., NeurIPS 2023). It has no values for CFA on the two
# synthetic sets, where its authors could not make CFA work.
_COLUMNS = ("optimizer", "learning_rate", "batch_size", "backbone", "pcir_weight")
_TABLE_7: dict[str, dict[str, tuple[str, float, int, str, float]]] = {
    "camelyon17": {
        "stfpm": ("sgd", 1e-2, 32, "resnet18", 100),
        "reverse-distillation": ("adam", 1e-2, 32, "wide_resnet50_2", 10),
        "cfa": ("adamw", 1e-5, 16, "resnet18", 100),
        "mean-shift": ("adam", 1e-3, 32, "resnet50", 10),
        "csi": ("adam", 1e-3, 64, "resnet18", 1),
        "red-panda": ("sgd", 1e-4, 128, "resnet50", 10),
    },
    "mnist": {
        "stfpm": ("sgd", 1e-1, 32, "resnet18", 1),
        "reverse-distillation": ("adam", 1e-2, 32, "wide_resnet50_2", 10),
        "mean-shift": ("adam", 1e-3, 32, "resnet50", 1),
        "csi": ("adam", 1e-3, 32, "resnet18", 1),
        "red-panda": ("sgd", 3e-4, 32, "resnet50", 10),
    },
    "fashion-mnist": {
        "stfpm": ("sgd", 1e-1, 32, "resnet18", 0.1),
        "reverse-distillation": ("adam", 1e-2, 32, "wide_resnet50_2", 1),
        "mean-shift": ("adam", 1e-3, 32, "resnet50", 10),
        "csi": ("adam", 1e-3, 32, "resnet18", 1),
        "red-panda": ("sgd", 3e-4, 32, "resnet50", 1),
    },
}
# What the table leaves out is taken from the authors' code, but for the synthetic sets' epochs.
_SYNTHETIC_EPOCHS = {"mean-shift": 2, "red-panda": 3}
PRESETS: dict[str, dict[str, Any]] = {
    f"{data_set}-{detector}": {
        **dict(zip(_COLUMNS, row, strict=True)),
        "detector": detector,
        "backbone": f"{row[3]}.tv_in1k",  # The authors use torchvision's weights.
        "input_size": 224 if data_set == "camelyon17" else 256,
        "epochs": 5 if data_set == "camelyon17" else _SYNTHETIC_EPOCHS.get(detector, 5),
        "norm_rate_factor": 1,
        "schedule": "constant",
        "precision": "fp32",
    }
    for data_set, rows in _TABLE_7.items()
    for detector, row in rows.items()
}
PRESETS = {"fast": {"detector": "fast"}} | PRESETS

_HINTS = {
    "pcir-weight": "Use a number from 0 up, or auto",
    "device": "Use auto, cpu, cuda or cuda:N",
}


def resolve_options(given: Mapping[str, Any]) -> Options:
    """Lay the caller's options over the `config` file's, the preset's and the detector's."""
    # A flag that was left out arrives as None, or as False if it is a switch.
    chosen = {name: v for name, v in given.items() if v is not None and v is not False}
    if config := chosen.pop("config", None):
        chosen = _read_config(Path(config)) | chosen
    if "preset" in chosen:
        if (preset := str(chosen["preset"])) not in PRESETS:
            raise InputError(f'There is no preset "{preset}". Choose from: {", ".join(PRESETS)}.')
        chosen = PRESETS[preset] | chosen
    if "epochs" in chosen:  # Whoever asks for a number of epochs gets no more than that.
        chosen.setdefault("min_steps", 0)
    detector = str(chosen.setdefault("detector", DEFAULT_DETECTOR))
    try:
        options = Options.model_validate({**registered(detector).defaults, **chosen})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0]).replace("_", "-")
        if fault["type"] == "extra_forbidden":
            known = ", ".join(Options.model_fields).replace("_", "-")
            raise InputError(f'There is no option "{name}". Choose from: {known}.') from None
        hint = _HINTS.get(name, fault["msg"])
        raise InputError(f"--{name} is {fault['input']!r}. {hint}.") from None
    if "batch_size" in chosen:
        return options
    processes = max(options.processes, int(os.environ.get("WORLD_SIZE", 1)))  # torchrun sets it.
    share = max(options.batch_size // processes, MIN_SHARE)
    return options.model_copy(update={"batch_size": share * processes})


def _read_config(path: Path) -> dict[str, Any]:
    """Read options from YAML or JSON. Values stay text, as flags are, so that 010 is not 8."""
    options: dict[str, Any] = {}
    for key, node in _parse_config(path).value:
        name, place = str(key.value).replace("-", "_"), f"{path} line {key.start_mark.line + 1}"
        is_list = name == "normal" and isinstance(node, yaml.SequenceNode)
        if not all(isinstance(n, yaml.ScalarNode) for n in (node.value if is_list else [node])):
            raise InputError(f"{place}: {name} takes one value, not several.")
        if name in options:
            raise InputError(f"{place}: {name} is given twice. Keep one.")
        options[name] = [item.value for item in node.value] if is_list else node.value
    nulls = ("", "~", "null", "Null", "NULL")
    options = {name: value for name, value in options.items() if value not in nulls}
    for name in options.keys() & {"weights", "slide_folder", "annotations"}:
        options[name] = path.parent / Path(options[name]).expanduser()
    if options.get("backbone", "").startswith(("./", "../")):
        options["backbone"] = path.absolute().parent / options["backbone"]
    return options


def _parse_config(path: Path) -> yaml.MappingNode:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over {MAX_CONFIG_BYTES // 1024} KiB, so it is no config.")
        # JSON may be indented with tabs, which YAML forbids.
        root = yaml.compose(text.replace("\t", " "), yaml.BaseLoader)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeError:
        raise InputError(f"{path} is in another encoding. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Write one option a line.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML or JSON: {error}") from error
    if not isinstance(root, yaml.MappingNode | None):
        raise InputError(f'{path} does not hold options. Write one a line, such as "epochs: 5".')
    return root or yaml.MappingNode("", [])
