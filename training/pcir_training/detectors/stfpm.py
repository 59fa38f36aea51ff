"""STFPM (Wang et al., 2021): a student learns a frozen teacher's features on normal tissue only."""

import torch
from anomalib.models.components import TimmFeatureExtractor
from anomalib.models.image.stfpm.torch_model import STFPMModel
from torch import Tensor

from pcir_training.detectors.base import Detector, Scores, Step
from pcir_training.nn.backbones import Backbone
from pcir_training.nn.features import RandomProjection, cosine_distance, sum_stages

STAGES = (1, 2, 3)


class Stfpm(Detector):
    """Scores a patch by how far the student's feature maps lie from the teacher's."""

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count)
        backbone.require_resnet("stfpm")
        teacher, student = backbone.trunk(STAGES).eval(), backbone.blank_trunk(STAGES)
        # Given a name, anomalib would download its own teacher. Given a network, it makes the
        # student of that same network, so the student is replaced.
        self.pair = STFPMModel(teacher.layers, teacher.network)
        self.pair.student_model = TimmFeatureExtractor(
            student.network, student.layers, requires_grad=True
        )
        self.standardise = teacher.standardise
        self.sketch = RandomProjection(teacher.channels[-1])

    def compare(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return each stage's student map (N×C×h×w) and 1 − cos to the teacher's (N×h×w)."""
        images = self.standardise(images)
        taught = self.pair.teacher_model(images).values()
        learnt = list(self.pair.student_model(images).values())
        return learnt, [cosine_distance(t, s) for t, s in zip(taught, learnt, strict=True)]

    def step(self, images: Tensor, sites: Tensor) -> Step:
        """Train the student to match the teacher at each position."""
        learnt, distances = self.compare(images)
        return Step(_total(distances).mean(), learnt, sites, penalty_scale=1 / len(images))

    def forward(self, images: Tensor) -> Scores:
        """Score by the student's mean cosine distance from the teacher, over the stages."""
        learnt, distances = self.compare(images)
        embedding = self.sketch(learnt[-1].mean(dim=(2, 3)))
        return Scores(_total(distances), embedding, sum_stages(distances))

    def optimizer(self, name: str, rate: float, batch_size: int) -> torch.optim.Optimizer:
        """Rescale SGD's rate and decay: the paper's are for a loss summed over the batch."""
        optimizer = super().optimizer(name, rate, batch_size)
        if name == "sgd":
            for group in optimizer.param_groups:
                group["lr"] *= batch_size
                group["weight_decay"] /= batch_size
        return optimizer


def _total(distances: list[Tensor]) -> Tensor:
    return torch.stack([d.mean(dim=(1, 2)) for d in distances]).sum(dim=0)
