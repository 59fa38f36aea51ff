"""Named sets of options: Table 7 of the paper (Carvalho et al., NeurIPS 2023)."""

from typing import Any

from pcir.errors import InputError

_COLUMNS = ("optimizer", "learning_rate", "batch_size", "backbone", "pcir_weight")

# The paper could not make CFA work on the two synthetic sets, and gives no values for it there.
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

# The table has no epochs. Camelyon17's, and its enlarged input, are those of the paper's code.
_BY_DATA_SET = {
    "camelyon17": {"input_size": 224, "epochs": 5},
    "mnist": {"input_size": 256},
    "fashion-mnist": {"input_size": 256},
}

PRESETS: dict[str, dict[str, Any]] = {
    f"{data_set}-{detector}": {
        "detector": detector,
        **dict(zip(_COLUMNS, row, strict=True)),
        **_BY_DATA_SET[data_set],
    }
    for data_set, rows in _TABLE_7.items()
    for detector, row in rows.items()
}


def preset(name: str) -> dict[str, Any]:
    if name not in PRESETS:
        raise InputError(f'There is no preset "{name}". Choose from: {", ".join(PRESETS)}.')
    return PRESETS[name]
