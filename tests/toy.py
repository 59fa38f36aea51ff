"""A real bundle around a hand-built graph, for tests that need a model but not training."""

import numpy as np
from onnx import helper, numpy_helper, parser

from pcir.bundle import GRAPH, write_bundle
from pcir.bundle.metadata import FORMAT_VERSION, Check, DataCounts, Metadata, SiteCounts
from pcir.data import open_data
from pcir.imaging.decode import COLOUR_POLICY
from pcir.runtimes.onnx import CpuRuntime
from pcir.sites.fit import fit_calibration, measure

SIDE = 48
UNCHECKED = Check(verdict="unchecked", message="A toy, which nobody has checked.")
AT_CHANCE = Check(
    verdict="fails_baseline", message="It guesses.", auroc=0.55, auroc_interval=(0.45, 0.65)
)


def toy_graph(seed=0):
    """Random filters pooled to a 3×3 map. The score is the map's mean."""
    graph = parser.parse_graph(f"""
        toy (uint8[N, {SIDE}, {SIDE}, 3] pixels)
            => (float[N] score, float[N, 16] embedding, float[N, 3, 3] heatmap) {{
            floats = Cast<to = 1>(pixels)
            planes = Transpose<perm = [0, 3, 1, 2]>(floats)
            edges = Conv<strides = [2, 2]>(planes, filters)
            energy = Abs(edges)
            regions = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(energy)
            embedding = ReduceMean<axes = [2, 3], keepdims = 0>(regions)
            heatmap = ReduceMean<axes = [1], keepdims = 0>(regions)
            score = ReduceMean<axes = [1, 2], keepdims = 0>(heatmap)
        }}""")
    filters = np.random.default_rng(seed).standard_normal((16, 3, 2, 2)).astype(np.float32) / 255
    filters -= filters.mean(axis=(2, 3), keepdims=True)
    graph.initializer.append(numpy_helper.from_array(filters, "filters"))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return model.SerializeToString()


def write_toy_bundle(folder, manifest, seed=0, check=UNCHECKED, **fields):
    """Calibrated on all the manifest's normal rows. Another seed gives another model."""
    graph = toy_graph(seed)
    rows = [row for row in open_data(manifest) if not row.label]
    normals = measure(CpuRuntime(graph, threads=1), rows, SIDE)
    sites = {
        site: SiteCounts(fitted=0, held_out=sum(row.site == site for row in rows), slides=0)
        for site in sorted({row.site for row in rows})
    }
    metadata = Metadata(
        format_version=FORMAT_VERSION,
        detector="toy",
        input_size=SIDE,
        mpp=1.0,
        false_alarm_rate=0.05,
        has_heatmap=True,
        colour_policy=COLOUR_POLICY,
        seed=seed,
        options={},
        data=DataCounts(normal=len(rows), unlabelled=0, anomalous=0, sites=sites),
        check=check,
        versions={},
    )
    calibration = fit_calibration(normals, normals[:0], normals[:0], 0.05)
    metadata = metadata.model_copy(update=fields)
    return write_bundle(folder, metadata, calibration, {GRAPH: graph}, force=True).path
