"""The fast detector: a small network that learns dense-kNN's features, novelty and head.

It searches no bank, so that nearly all its arithmetic is in convolutions, which INT8 speeds up.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, mse_loss, pad

from pcir_training.data.loaders import ImageBatches, as_images, read_pixels
from pcir_training.data.stain import random_view
from pcir_training.detectors.base import Step
from pcir_training.detectors.dense import DenseDetector, morphology
from pcir_training.detectors.dense_knn import DenseKnn
from pcir_training.nn.backbones import Backbone

CHANNELS = 48
LESSON_PIXELS = 4096 * 96**2  # Of the anomalous and diagnosed patches that are kept in memory.
FEATURE_SCALE = 0.12  # Gives the student's vectors about the length of the teacher's.


class Teacher(DenseKnn):
    """Dense-kNN with a larger bank, which costs nothing when scoring."""

    bank_size = 2048


class Fast(DenseDetector):
    """A student of five convolutions, distilled from dense-kNN on the user's own patches."""

    side_multiple = 2

    def __init__(self, backbone: Backbone, site_count: int) -> None:
        super().__init__(backbone, site_count, CHANNELS)
        self.teacher = Teacher(backbone, site_count).requires_grad_(False)
        self.student = nn.Sequential(
            nn.Conv2d(4, 32, 3, padding=1, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2, ceil_mode=True),
            _block(32, 32),
            _block(32, 64, stride=2),
            _block(64, 64),
            _block(64, 64),
            nn.Conv2d(64, CHANNELS, 1, bias=False),
            nn.BatchNorm2d(CHANNELS, affine=False),
        )
        self.decoder = nn.Linear(CHANNELS, len(self.teacher.centre))  # For training only.
        self.regressor = nn.Sequential(nn.Linear(CHANNELS, 64), nn.ReLU(), nn.Linear(64, 1))
        # The head trains only if the teacher has one. It also sees colour, coarsely.
        self.tint = nn.Sequential(_block(4, 16), _block(16, 32, stride=2)).requires_grad_(False)
        self.classifier = nn.Sequential(nn.Linear(CHANNELS + 32, 64), nn.ReLU(), nn.Linear(64, 1))
        self.classifier.requires_grad_(False)
        self.lessons: Tensor | None = None

    def features(self, images: Tensor) -> Tensor:
        """Run the student on the grey patch."""
        # ONNX Runtime's quick INT8 kernels need channels in fours, so each 2×2 pixels become four
        # channels. Its transpose for `pixel_unshuffle` would take as long as a convolution.
        blocks = morphology(images)[:, 0].unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        maps: Tensor = self.student(blocks.transpose(2, 3).flatten(3).permute(0, 3, 1, 2))
        return FEATURE_SCALE * maps.permute(0, 2, 3, 1)

    def novelty(self, features: Tensor) -> Tensor:
        """Predict the teacher's standardised distance to its bank."""
        predicted: Tensor = self.regressor(self.less_own_mean(features) / FEATURE_SCALE)
        return predicted[..., 0]

    def evidence(self, images: Tensor, features: Tensor) -> Tensor:
        """Predict the teacher's standardised head."""
        # The mean of each 4×4 pixels. ONNX Runtime's AveragePool takes four times as long.
        padded = pad(images, [1, 1, 1, 1]) if images.shape[-1] % 4 else images
        coarse = padded.unflatten(3, (-1, 4)).unflatten(2, (-1, 4)).mean(dim=(3, 5)) - 0.7
        colours = self.tint(torch.cat([coarse, coarse[:, 2:] - coarse[:, :1]], dim=1))
        inputs = torch.cat([features / FEATURE_SCALE, colours.permute(0, 2, 3, 1)], dim=-1)
        predicted: Tensor = self.classifier(inputs)
        return predicted[..., 0]

    def begin(self, normals: Iterable[Tensor]) -> None:
        """Fit the teacher, which needs no gradient steps."""
        self.teacher.begin(normals)
        self.teacher.finish(normals, [])

    def learn(self, examples: ImageBatches) -> None:
        """Teach the teacher, and keep the patches that are not normal to show beside the others."""
        self.teacher.learn(examples)
        normals = [row for row in examples.rows if row.label is False]
        self.teacher.finish(replace(examples, rows=normals), [])
        self.weigh(self.teacher.weights)
        self.unseen_scores = self.teacher.unseen_scores
        for part in (self.tint, self.classifier):
            part.requires_grad_(self.weights.head > 0)
        others = [row for row in examples.rows if row.label is not False]
        kept = others[: LESSON_PIXELS // examples.side**2]
        self.lessons = torch.stack([read_pixels(row, examples.side) for row in kept])

    def step(self, images: Tensor, sites: Tensor) -> Step:
        """Match the teacher's features, its maps and, above all, those maps' means."""
        images = _distort(images)
        if self.lessons is not None:
            drawn = self.lessons[torch.randint(len(self.lessons), (len(images) // 2,))]
            images = torch.cat([images, as_images(drawn.to(images.device))])
        images = random_view(images)
        features = self.features(images)
        grid = features.shape[1:3]
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            taught = self.teacher.features(images)
            targets = self.teacher.standard_terms(images, taught)
            taught = interpolate(taught.movedim(3, 1), grid) / taught.square().mean().sqrt()
        loss = mse_loss(self.decoder(features / FEATURE_SCALE), taught.movedim(1, 3))
        for n, term in self.terms(images, features).items():
            if n != 1:  # The colour statistic is computed, not learnt.
                error = term - interpolate(targets[n][:, None], grid, mode="bilinear")[:, 0]
                loss = loss + 0.08 * error.square().mean() + error.mean((1, 2)).square().mean() / 2
        return Step(loss, [features[: len(sites)].mean(dim=(1, 2))], sites)


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _distort(images: Tensor) -> Tensor:
    """Enlarge some patches, and fill the pale spaces of others with their own tissue.

    The student must agree with its teacher on abnormal tissue too, and these stand in for it.
    """
    side = images.shape[-1]
    crop = int(torch.randint(side * 6 // 10, side, ()))
    enlarged = interpolate(images[..., :crop, :crop], side, mode="bicubic").clamp(0, 1)
    other = images.rot90(1, dims=(2, 3)).roll(side // 3, dims=3)
    paler = avg_pool2d((images - other).mean(dim=1, keepdim=True), 5, stride=1, padding=2)
    overgrown = images.lerp(other, torch.sigmoid(paler / 0.03))
    draw = images.new_empty(len(images), 1, 1, 1).uniform_()
    return torch.where(draw < 0.25, enlarged, torch.where(draw < 0.55, overgrown, images))
