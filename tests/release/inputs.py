"""Patches, manifests and backbone weights, made the same way on every machine.

The stored results were computed from these, so no function here may change what it returns.
"""

import csv
import io
import json
import math
import shutil
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

STORED = Path(__file__).parent / "stored"
RELEASES = ["0.1.0", "0.2.0"]
TRAINED = {"0.1.0": "region-knn", "0.2.0": "dense-knn"}  # The default detector of each.
SITE = "synthetic-a"
BACKBONE = "regnetx_002"


def stored_json(name, release="0.1.0"):
    return json.loads((STORED / release / name).read_text(encoding="utf-8"))


def unpack(release, folder):
    """Copy what a release wrote, and the inputs that it was given, into one folder."""
    for part in ("inputs", release):
        shutil.copytree(STORED / part, folder, dirs_exist_ok=True)
    shutil.unpack_archive(folder / "models.tar.xz", folder, filter="data")
    return folder


def patch(number, *, anomalous=False):
    """One of the stored 48×48 patches, turned and shifted so that each number gives another."""
    files = sorted(STORED.glob(f"inputs/patches/{'anomalous' if anomalous else 'normal'}-*.png"))
    variant, index = divmod(number, len(files))
    with Image.open(files[index]) as image:
        pixels = np.rot90(np.asarray(image), variant)
    return np.ascontiguousarray(np.roll(pixels, 5 * (variant // 4), axis=(0, 1)))


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def write_labelled(folder, *, slides=8, normal=4, anomalous=1):
    """Write patches as site/slide/label/N.png at two sites, and return their manifest."""
    rows = [("path", "site", "slide", "label")]
    for site in ("synthetic-a", "synthetic-b"):
        for slide in (f"{site}-{number}" for number in range(slides)):
            for label in ["normal"] * normal + ["tumor"] * anomalous:
                path = f"labelled/{site}/{slide}/{label}/{len(rows)}.png"
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(png(patch(len(rows), anomalous=label == "tumor")))
                rows.append((path, site, slide, label))
    with (folder / "labelled.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "labelled.csv"


def zip_of_patches(count):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for number in range(count):
            archive.writestr(f"{number}.png", png(patch(number)))
    return file.getvalue()


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_backbone_weights(path):
    """Write weights for BACKBONE that follow from each tensor's name and shape."""
    import timm
    from safetensors.numpy import save_file

    tensors = {}
    for name, tensor in timm.create_model(BACKBONE, num_classes=0).state_dict().items():
        is_scale = name.endswith((".weight", ".running_var"))
        tensors[name] = np.full_like(tensor.numpy(), is_scale)
        if tensor.ndim > 1:
            # NumPy keeps a bit generator's raw stream the same in every version.
            bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(tensor.numel())
            limit = math.sqrt(6 / tensor[0].numel())
            values = limit * (bits / 2**63 - 1)
            tensors[name] = values.astype(np.float32).reshape(tuple(tensor.shape))
    save_file(tensors, path)
    return path
