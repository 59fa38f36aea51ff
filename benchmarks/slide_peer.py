"""TIAToolbox's engine on the same graph and slide, with `slide_script.py`'s arguments.

It runs in an environment of its own, with `tiatoolbox` and `onnxruntime`, and downloads nothing.
"""

import os
import sys

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

import numpy as np
import onnxruntime
import openslide
from tiatoolbox.models.engine.patch_predictor import PatchPredictor
from tiatoolbox.models.models_abc import ModelABC

MASK_SCALE = 32

graph, path, mpp, *tissue, out = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
session = onnxruntime.InferenceSession(graph, options)
side = session.get_inputs()[0].shape[1]


class Graph(ModelABC):
    def forward(self, pixels):
        return session.run(["score"], {"pixels": pixels.numpy()})[0]

    @staticmethod
    def infer_batch(model, batch_data, *, device):
        return model(batch_data)[:, None]


left, top, right, bottom = (int(edge) // MASK_SCALE for edge in tissue)
mask = np.zeros([along // MASK_SCALE for along in openslide.OpenSlide(path).dimensions[::-1]], "u1")
mask[top:bottom, left:right] = 1
PatchPredictor(Graph(), batch_size=64, num_workers=os.cpu_count(), verbose=False).run(
    [path],
    masks=[mask],
    patch_mode=False,
    input_resolutions=[{"units": "mpp", "resolution": float(mpp)}],
    patch_input_shape=(side, side),
    stride_shape=(side, side),
    save_dir=out,
    output_type="zarr",
    return_probabilities=True,
)
