"""The checks of real tissue that comes without slide ids."""

import numpy as np
import pytest

from pcir.calibration.reference import AnomalyShift, FourierFeatures, Reference, statistics_in
from pcir.data import open_data
from pcir.drift import RunningSum
from pcir.drift.changes import SWAPPED
from pcir.drift.signals import BETWEEN_SLIDES, WindowTest
from pcir.drift.slide_check import SlideTest
from pcir.imaging.stain import restain
from pcir.imaging.tissue import STATISTICS, stain_and_focus
from pcir.sites.fit import read_tissue


def normals(manifest, site=None):
    """The pixels of the normal patches, and the number of each one's slide."""
    rows = [row for row in open_data(manifest) if not row.label and site in (None, row.site)]
    kept, patches, _ = zip(*read_tissue(rows, 96), strict=True)
    slides = np.unique([row.slide or "" for row in kept], return_inverse=True)[1]
    return np.stack([patch.pixels for patch in patches]), slides


def drift_features(pixels):
    fourier = FourierFeatures(np.ones((1, 64)), STATISTICS)
    return fourier.drift_features(stain_and_focus(pixels), np.zeros((len(pixels), 1)))


def without_ids(features):
    return Reference.fit(features, np.full(len(features), -1))


def alarms(reference, mean):
    window = [RunningSum(32, 32 * np.append(mean, 0))] * 8
    anomalies = AnomalyShift(np.zeros_like(mean), 32)
    return WindowTest(window, anomalies, 0.05, False, reference).signals["acquisition"].is_over


@pytest.fixture(scope="module")
def torino(real_data):
    return normals(real_data / "colon/train.csv", "torino")[0]


def test_the_prior_is_how_idcs_training_patients_differ(real_data):
    pixels, slides = normals(real_data / "idc/train.csv")
    between = Reference.fit(drift_features(pixels), slides).between
    columns = statistics_in(len(between))
    np.testing.assert_allclose(BETWEEN_SLIDES, between[np.ix_(columns, columns)], atol=5e-4)


def test_three_slides_that_differ_as_another_labs_patients_do_stay_quiet(real_data, torino):
    pixels, slides = normals(real_data / "colon/train.csv", "warwick")
    features, reference = drift_features(pixels), without_ids(drift_features(torino))
    patients = np.stack([features[slides == slide].mean(axis=0) for slide in np.unique(slides)])
    gaps = np.random.default_rng(0).choice(patients - patients.mean(axis=0), (200, 3)).mean(axis=1)
    assert np.mean([alarms(reference, reference.mean + gap) for gap in gaps]) <= 0.05


@pytest.mark.parametrize("stains", [(0.6, 1.4), (0.8, 1.2), (0.55, 1)])
def test_a_change_of_stain_is_still_drift(torino, stains):
    shifted = drift_features(restain(torino[::6], *stains))
    assert alarms(without_ids(drift_features(torino)), shifted.mean(axis=0))


def test_only_swapped_channels_are_called_so_and_not_another_laboratory(real_data):
    radboud, utrecht = (normals(real_data / "pcam/valid.csv", s)[0] for s in ("radboud", "utrecht"))
    reference = without_ids(drift_features(utrecht))
    test = SlideTest(reference, AnomalyShift(np.zeros_like(reference.mean), 32))

    def named(pixels):
        runs = (
            RunningSum.of(np.c_[drift_features(run), np.zeros(32)])
            for run in np.split(pixels[:320], 10)
        )
        return [test.check(run, is_unusable=True).changes[0] for run in runs]

    assert set(named(utrecht[..., ::-1])) == {SWAPPED}
    assert SWAPPED not in named(radboud)
