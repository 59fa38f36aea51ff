"""The paper's AUROCs on Camelyon17's two unseen hospitals (Tables 2 and 3 of its appendix).

Its other figures measure set-ups that it does not fully state, so none of ours is comparable.
"""

from pcir.data.public.camelyon17 import OFFICIAL_COUNTS
from pcir_training.experiments.results import RunResult
from pcir_training.experiments.trials import Request
from pcir_training.options import PRESETS

# The paper calls them e4 and e5. Their sizes say which centres they are.
_SIZES = {"centre-1": OFFICIAL_COUNTS["val"], "centre-2": OFFICIAL_COUNTS["test"]}

# Without PCIR, then with it; in each, e4 then e5.
TABLES = {
    2: {
        "stfpm": ((0.753, 0.745), (0.798, 0.774)),
        "reverse-distillation": ((0.716, 0.723), (0.744, 0.718)),
        "cfa": ((0.454, 0.590), (0.473, 0.595)),
        "mean-shift": ((0.703, 0.701), (0.772, 0.770)),
        "csi": ((0.491, 0.531), (0.581, 0.600)),
        "red-panda": ((0.641, 0.651), (0.731, 0.740)),
    },
    3: {
        "stfpm": ((0.771, 0.735), (0.782, 0.759)),
        "reverse-distillation": ((0.707, 0.710), (0.714, 0.715)),
        "cfa": ((0.559, 0.643), (0.561, 0.644)),
        "mean-shift": ((0.739, 0.690), (0.747, 0.731)),
        "csi": ((0.571, 0.541), (0.624, 0.611)),
        "red-panda": ((0.751, 0.641), (0.770, 0.751)),
    },
}


def paper_figure(request: Request, run: RunResult, test: str) -> float | None:
    """Return the paper's AUROC, if the run has its budget, options, weight and test set."""
    table = TABLES.get(request.experiment.paper_table or 0, {})
    if request.budget != "paper" or request.training.keys() - {"device"}:
        return None
    if run.detector not in table or run.arm.shuffled:
        return None
    if run.arm.weight not in (0, PRESETS[f"camelyon17-{run.detector}"]["pcir_weight"]):
        return None
    if run.tests[test].normal + run.tests[test].anomalous != _SIZES.get(test):
        return None
    return table[run.detector][run.arm.weight > 0][list(_SIZES).index(test)]
