"""The script that a user would write in place of `pcir slide`. It is told where the tissue is.

python benchmarks/slide_script.py GRAPH SLIDE MPP LEFT TOP RIGHT BOTTOM OUT
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import openslide
from PIL import Image

graph, path, mpp, *tissue, out = sys.argv[1:]
left, top, right, bottom = map(int, tissue)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1  # The fastest way to use every core, and the same as pcir's.
session, slide = onnxruntime.InferenceSession(graph, options), openslide.OpenSlide(path)
side = session.get_inputs()[0].shape[1]
step = round(side * float(mpp) / float(slide.properties["openslide.mpp-x"]))
level = slide.get_best_level_for_downsample(1.1 * step / side)
size = (round(step / slide.level_downsamples[level]),) * 2
corners = [(x, y) for y in range(top, bottom, step) for x in range(left, right, step)]


def score(batch):
    regions = (slide.read_region(corner, level, size).convert("RGB") for corner in batch)
    tiles = [region.resize((side, side), Image.Resampling.BILINEAR) for region in regions]
    return session.run(["score"], {"pixels": np.stack(tiles)})[0]


with ThreadPoolExecutor(os.cpu_count()) as pool:
    scores = pool.map(score, (corners[at : at + 16] for at in range(0, len(corners), 16)))
    np.savetxt(out, np.column_stack([corners, np.concatenate(list(scores))]))
