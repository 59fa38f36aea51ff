"""What experiments train and test on: the generator, the folds and the grid of trials."""

import colorsys
import gzip
from collections import Counter

import numpy as np
import pytest
import torch

from pcir.errors import InputError
from pcir.imaging.decode import read_image
from pcir.imaging.stain import UNMIX, optical_density
from pcir_training.data.stain import DYE_SCALE
from pcir_training.experiments import folds
from pcir_training.experiments.folds import Restained, Source
from pcir_training.experiments.glyphs import GREY, STYLES, TEXTURES, Drawing, read_glyphs
from pcir_training.experiments.pretraining import irm_loss, lisa_partners
from pcir_training.experiments.results import Arm
from pcir_training.experiments.trials import plan_trials, slug
from tests.training.experiments.test_layouts import write_camelyon17, write_idx, write_waterbirds

BLOCK = np.full((28, 28), 255, np.uint8)


@pytest.fixture(scope="module")
def glyphs(tmp_path_factory):
    return write_idx(tmp_path_factory.mktemp("glyphs"))


def ink(canvas=64, seed=0, **factors):
    pixels = Drawing(BLOCK, STYLES["style-a"][0]._replace(**factors), canvas, seed).read()
    inked = (pixels != GREY).any(axis=2)
    return pixels[inked], np.argwhere(inked)


@pytest.mark.parametrize("hue", [0, 120, 180, 300])
def test_a_glyph_has_its_hue(hue):
    for seed in range(5):
        found = 360 * colorsys.rgb_to_hls(*ink(seed=seed, hue=hue)[0].mean(axis=0) / 255)[0]
        assert abs((found - hue + 180) % 360 - 180) < 16


def test_lightness_scale_and_position_come_in_their_order():
    lightness = [ink(lightness=level)[0].mean() for level in (0, 2, 4, 6)]
    areas = [len(ink(scale=scale)[1]) for scale in (1.2, 1.4)]
    places = [(1, 1), (3, 3), (5, 5)]
    rows, columns = np.transpose([ink(position=place)[1].mean(axis=0) for place in places])
    for values in (lightness, areas, rows, columns):
        assert (np.diff(values) > 0).all()


def test_a_small_canvas_keeps_the_whole_glyph():
    factors = {"scale": 1.4, "position": (5, 5)}
    for seed in range(20):
        assert np.array_equal(ink(64, seed, **factors)[0], ink(256, seed, **factors)[0])


def test_textures_are_distinct_and_not_flat():
    fields = np.array([texture.clip(0, 1).ravel() for texture in TEXTURES.values()])
    assert fields.std(axis=1).min() > 0.2
    assert np.abs(np.corrcoef(fields) - np.eye(4)).max() < 0.3


def test_shifts_accumulate_and_take_values_that_training_never_has(glyphs):
    (fold,) = folds.synthetic(Source(str(glyphs)), normal=4, anomalous=9)
    trained = {row.image.style for row in fold.train}
    for test in fold.tests:
        for style in {row.image.style for row in test.rows}:
            is_new = [all(style[i] != known[i] for known in trained) for i in range(5)]
            assert is_new == [i < test.shifts for i in range(5)]


def test_synthetic_tests_are_the_same_unseen_glyphs_under_each_shift(glyphs):
    (fold,) = folds.synthetic(Source(str(glyphs)), normal=4, anomalous=9)
    assert [test.shifts for test in fold.tests] == [0, 1, 2, 3, 4]
    (paths,) = {tuple(row.path for row in test.rows) for test in fold.tests}
    assert not set(paths) & {row.path for row in [*fold.train, *(r for r, _ in fold.content)]}
    assert len({read_image(test.rows[0].image).tobytes() for test in fold.tests}) == 5
    assert set(Counter((row.site, row.label) for row in fold.tests[0].rows).values()) == {5}
    assert {kind for _, kind in fold.content} == set(range(9))


def test_real_mnist_is_read(real_data):
    images, classes = read_glyphs(real_data / "mnist", "t10k")
    assert images.shape == (10_000, 28, 28)
    assert np.bincount(classes)[[4, 9]].tolist() == [982, 1009]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-20], "is damaged"),
        (lambda data: b"", "is damaged"),
        (lambda data: gzip.decompress(data)[:-1], "is damaged"),
        (lambda data: b"<html>Not found, and sorry</html>", "not an idx file"),
    ],
)
def test_a_bad_idx_file_is_named(tmp_path, spoil, message):
    path = write_idx(tmp_path) / "train-images-idx3-ubyte.gz"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name} .*{message}"):
        read_glyphs(tmp_path, "train")


def test_the_stain_shift_lies_outside_trainings_jitter():
    pixels = np.full((1, 1, 3), (140, 80, 160), np.uint8)
    before, after = (optical_density(p)[0, 0] @ UNMIX for p in (pixels, Restained(pixels).read()))
    assert (np.abs(np.log(after[:2] / before[:2])) > 1.2 * DYE_SCALE).all()


def test_camelyon17_with_two_hospitals_tests_the_third_as_unseen(tmp_path):
    (fold,) = folds.camelyon17(Source(str(write_camelyon17(tmp_path))), centres=(0, 3))
    assert {(row.site[-1], row.split) for row in fold.train} == {("0", "train"), ("3", "train")}
    assert {t.name[-1]: t.shifts for t in fold.tests} == {"0": 0, "3": 0, "1": 1, "2": 1, "4": 1}
    assert all(row.split != "train" for test in fold.tests for row in test.rows)


def test_waterbirds_shifted_test_swaps_the_backgrounds(tmp_path):
    (fold,) = folds.waterbirds(Source(str(write_waterbirds(tmp_path))))
    usual, swapped = ({(row.label, row.site) for row in test.rows} for test in fold.tests)
    assert usual == {(False, "land"), (True, "water")}
    assert swapped == {(False, "water"), (True, "land")}


def test_a_site_left_out_is_never_trained_on_and_no_slide_is_on_both_sides(synthetic_manifest):
    first, second = folds.leave_one_site_out(Source(str(synthetic_manifest)))
    for fold, kept, left in ((first, "b", "a"), (second, "a", "b")):
        assert {row.site[-1] for row in fold.train} == {kept}
        assert {test.name[-1]: test.shifts for test in fold.tests} == {kept: 0, left: 1}
        tested = {row.slide for test in fold.tests for row in test.rows}
        assert len(tested) == 12
        assert not tested & {row.slide for row in fold.train}


def manifest_of(path, header, rows):
    """The folds open no image, so none is written."""
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return str(path)


def slides_of(counts, *extra):
    return [
        (f"{site}{slide}-{label}.png", site, f"{site}{slide}", label, *extra)
        for site, count in counts.items()
        for slide in range(count)
        for label in (0, 1)
    ]


def test_a_slide_whose_patient_is_on_some_rows_only_is_not_set_aside_in_part(tmp_path):
    rows = [(*row, f"p{row[2]}" * row[3]) for row in slides_of({"a": 40})]
    data = manifest_of(tmp_path / "data.csv", "path,site,slide,label,patient", rows)
    (fold,) = folds.stain_shift(Source(data))
    tested = {row.slide for row in fold.tests[0].rows}
    assert len(tested) == 10
    assert tested.isdisjoint(row.slide for row in fold.train)


def test_every_fold_tests_the_site_that_it_leaves_out(tmp_path, caplog):
    rows = slides_of({"a": 8, "b": 2, "c": 1})
    found = folds.leave_one_site_out(
        Source(manifest_of(tmp_path / "data.csv", "path,site,slide,label", rows))
    )
    left_out = {fold.name: [test.name for test in fold.tests if test.shifts] for fold in found}
    assert left_out == {"without a": ["a"], "without b": ["b"]}
    assert {row.site for row in found[0].train} == {"b", "c"}
    assert '"c" has one patient or slide' in caplog.text


def test_data_of_one_split_needs_no_split_option(tmp_path):
    def named(split, site):
        rows = slides_of({site: 8}, split)
        return manifest_of(tmp_path / f"{split}-{site}.csv", "path,site,slide,label,split", rows)

    (fold,) = folds.stain_shift(Source(named("train", "a")))
    assert (len(fold.train), len(fold.tests[0].rows)) == (12, 4)
    for split in ("train", "test"):
        (fold,) = folds.stain_shift(Source(named("train", "a"), named(split, "b")))
        assert (len(fold.train), len(fold.tests[0].rows)) == (16, 16)
    with pytest.raises(InputError, match=r'no rows in split "train", only in test\. Give'):
        folds.stain_shift(Source(named("test", "a")))


@pytest.mark.parametrize("make", [folds.stain_shift, folds.leave_one_site_out])
def test_a_trained_patch_is_never_tested_and_a_shared_slide_needs_force(tmp_path, make):
    header, rows = "path,site,slide,label", slides_of({"a": 2, "b": 2})
    data = manifest_of(tmp_path / "data.csv", header, rows)
    same = manifest_of(tmp_path / "same.csv", header, [(f"./{p}", *rest) for p, *rest in rows])
    with pytest.raises(InputError, match=r"4 test rows, such as \./a0-0\.png, are training rows"):
        make(Source(data, same))
    others = manifest_of(tmp_path / "others.csv", header, [(f"x{p}", *rest) for p, *rest in rows])
    with pytest.raises(InputError, match=r"4 patients or slides, such as a0, have both .* --force"):
        make(Source(data, others))
    assert make(Source(data, others, force=True))


def test_one_site_can_be_left_out_and_rows_with_no_label_are_not_normal(tmp_path):
    rows = [*slides_of({"a": 8, "b": 8}), ("unknown.png", "a", "a9", "")]
    data = manifest_of(tmp_path / "data.csv", "path,site,slide,label", rows)
    (fold,) = folds.by_site(Source(data, left_out="b"))
    assert {(row.site, row.label) for row in fold.train} == {("a", False), ("a", True)}
    assert {test.name: test.shifts for test in fold.tests} == {"a": 0, "b": 1}
    assert not any(test.shifts for test in folds.by_site(Source(data))[0].tests)
    with pytest.raises(InputError, match="no training rows from c"):
        folds.by_site(Source(data, left_out="c"))


def test_arms_have_the_same_rows_and_options_but_for_the_weight(glyphs):
    given = {"detectors": ["stfpm"], "seeds": [3], "control": True, "max_patches": 30}
    baseline, pcir, control = trials = plan_trials("mnist", Source(str(glyphs)), **given)
    assert [t.arm for t in trials] == [Arm(), Arm(weight=1), Arm(weight=1, shuffled=True)]
    assert pcir.options == control.options == baseline.options.model_copy(update={"pcir_weight": 1})
    assert baseline.fold is pcir.fold is control.fold


def test_the_paper_budget_is_table_7_and_the_ablation_its_grid(glyphs):
    planned = plan_trials("mnist-weights", Source(str(glyphs)), "paper", seeds=[0])
    trials = [t for t in planned if t.options.detector == "reverse-distillation"]
    assert [t.options.pcir_weight for t in trials] == [0, 0.001, 0.01, 0.1, 1, 10, 100]
    assert {(t.options.backbone, t.options.max_patches) for t in trials} == {
        ("wide_resnet50_2.tv_in1k", None)
    }
    assert read_image(trials[0].fold.train[0].image).shape == (256, 256, 3)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"name": "cifar"}, 'no experiment "cifar". Choose from: camelyon17-two'),
        ({"budget": "huge"}, 'no budget "huge"'),
        ({"detectors": ["padim"]}, 'no detector "padim"'),
        ({"seed": 1}, "sets each run's seed. Give"),
        ({"pcir_weights": [-1]}, "--pcir-weight is -1"),
        ({"name": "mnist"}, "train-labels-idx1-ubyte.gz is damaged or missing"),
        ({"name": "waterbirds"}, "Give a copy of Waterbirds"),
        ({"name": "camelyon17-three"}, "no training rows from centre-0"),
    ],
)
def test_a_mistake_is_explained_before_any_run(synthetic_manifest, asked, message):
    usual = {"name": "stain-shift", "source": Source(str(synthetic_manifest))}
    with pytest.raises(InputError, match=message):
        plan_trials(**usual | asked)


def test_any_sites_name_makes_a_folder_of_its_own():
    names = [slug(f"without {site}") for site in ("a/b", "a b", "a-b", "a%2fb", "../..")]
    assert len(set(names)) == len(names)
    assert not any("/" in name for name in names)


def test_irm_adds_each_sites_squared_slope():
    torch.manual_seed(0)
    logits, classes = torch.randn(8, 3, dtype=torch.float64), torch.randint(3, (8,))
    sites = torch.arange(8) % 2
    slopes = (logits.softmax(dim=1) * logits).sum(dim=1) - logits[range(8), classes]
    penalty = sum(slopes[sites == site].mean() ** 2 for site in (0, 1)) / 2
    risk = torch.nn.functional.cross_entropy(logits, classes)
    assert irm_loss(logits, classes, sites, 10).item() == pytest.approx(risk + 10 * penalty)


def test_lisa_pairs_share_either_the_class_or_the_site():
    cells, rng = [(site, kind) for site in "ab" for kind in range(3)], np.random.default_rng(0)
    shared = {
        (ours[0] == theirs[0], ours[1] == theirs[1])
        for _ in range(10)
        for ours, theirs in zip(cells, lisa_partners(cells, cells, rng), strict=True)
    }
    assert shared == {(True, False), (False, True)}
