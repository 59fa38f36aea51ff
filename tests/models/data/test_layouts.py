"""Folders of classes, benchmarks' layouts, and the masks among their images."""

import numpy as np
import pytest
from PIL import Image

from pcir.data import Declared, open_data, select_for_fitting
from pcir.errors import InputError
from pcir.imaging.synthetic import synthetic_patch

TISSUE = Image.fromarray(synthetic_patch(np.random.default_rng(0), side=48))
DISC = np.hypot(*np.ogrid[-24:24, -24:24]) < 15
MASKS = {
    "grey": Image.fromarray(DISC * np.uint8(255)),
    "palette": Image.fromarray(DISC.astype(np.uint8)).convert("P"),
    "colour": Image.fromarray(DISC[..., None] * np.array([200, 0, 40], np.uint8)),
}


def save(root, *paths, image=TISSUE):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / path)
    return root


def classes(root, *names):
    return save(root, *(f"{name}/a.png" for name in names))


@pytest.mark.parametrize(
    "names",
    [
        ["NORM", "LYM", "TUM"],
        ["colon_n", "colon_aca"],
        ["lung_n", "lung_aca", "lung_scc"],
        ["01_TUMOR", "02_STROMA", "03_COMPLEX"],
        ["Normal", "Benign", "InSitu", "Invasive"],
        ["leeds/NORM", "leeds/TUM"],
        ["train/ADI", "test/MUC"],
        ["class_0", "class_1"],
        ["smooth muscle", "fat"],
        ["gleason_3", "gleason_4"],
        ["gastritis", "signet ring carcinoma", "adenoma"],
    ],
    ids=str,
)
def test_classes_never_become_sites(tmp_path, names):
    with pytest.raises(InputError, match=rf"{names[0].split('/')[-1]}.*--layout.*--normal"):
        select_for_fitting(open_data(classes(tmp_path, *names)), Declared())
    assert {row.site for row in open_data(tmp_path, labels=False)} <= {"default", "leeds"}


def test_normal_names_class_folders(tmp_path):
    dataset = open_data(classes(tmp_path, "a/NORM", "a/LYM", "b/TUM"), Declared(normal="norm,lym"))
    assert [(row.site, row.label) for row in dataset] == [("a", False), ("a", False), ("b", True)]
    assert 'anomalous: "TUM"' in dataset.description
    with pytest.raises(InputError, match=r'"NROM".*"LYM", "NORM", "TUM"'):
        open_data(tmp_path, Declared(normal="NROM"))


def test_hospitals_named_like_classes(tmp_path):
    names = ["bad homburg", "netherlands cancer institute", "tum"]
    dataset = open_data(classes(tmp_path, *(f"{name}/normal" for name in names)))
    assert [row.site for row in dataset] == names


def test_a_folder_for_each_patient(tmp_path):
    dataset = open_data(classes(tmp_path / "a", "patient_01", "case-2"))
    assert [(r.site, r.patient) for r in dataset] == [
        ("default", "case-2"),
        ("default", "patient_01"),
    ]


BENCHMARKS = {
    "mvtec": (["train/good", "test/good", "test/crack", "test/cut"], ["ground_truth/crack"]),
    "category": (["x/train/good", "x/test/good", "x/test/a", "x/test/b"], ["x/ground_truth/a"]),
    "bmad": (
        ["train/good", "test/good/img", "test/Ungood/img", "valid/Ungood/img"],
        ["test/good/label", "test/Ungood/anomaly_mask"],
    ),
    "btad": (["train/ok", "test/ok", "test/ko", "val/ko"], ["ground_truth/ko"]),
}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_layouts(tmp_path, name):
    folders, masks = BENCHMARKS[name]
    save(tmp_path, *(f"{folder}/a.png" for folder in masks), image=MASKS["grey"])
    dataset = open_data(classes(tmp_path, *folders))
    rows = {row.path.removesuffix("/a.png"): row for row in dataset}
    assert [rows[folder].label for folder in folders] == [False, False, True, True]
    assert [rows[folder].split for folder in folders[:3]] == ["train", "test", "test"]
    assert (len(rows), dataset.skipped) == (4, {"masks": len(masks)})


def test_a_benchmarks_test_folder_on_its_own(tmp_path):
    classes(tmp_path, "test/crack", "test/good")
    assert [row.label for row in open_data(tmp_path / "test")] == [True, False]


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(
    "mask",
    [
        "t{}.png",
        "t{}_mask.png",
        "t{}-labelled.tif",
        "mask_{}.png",
        "t{}_cls.png",
        "t{}.mask.png",
        "masks/t{}.png",
    ],
)
def test_masks_are_passed_over_and_counted(tmp_path, mask, kind):
    save(tmp_path, *map(mask.format, range(3)), image=MASKS[kind])
    dataset = open_data(save(tmp_path, "t0.jpg", "t1.jpg", "t2.jpg"))
    assert [row.path for row in dataset] == ["t0.jpg", "t1.jpg", "t2.jpg"]
    assert dataset.skipped == {"masks": 3}
    assert "masks passed over: 3" in dataset.description


def test_a_lossy_mask(tmp_path):
    save(tmp_path, "a_mask.jpg", image=MASKS["colour"])
    assert [row.path for row in open_data(save(tmp_path, "a.jpg"))] == ["a.jpg"]


def test_tissue_is_kept_whatever_its_name(tmp_path):
    names = ["a.jpg", "a.png", "a_label_1.png", "a_rotated.png", "b_masked.png"]
    save(tmp_path, "glass.png", image=Image.new("RGB", (48, 48), "white"))
    assert [row.path for row in open_data(save(tmp_path, *names))] == [*names, "glass.png"]


def test_test_sites_are_not_taken_for_defects(tmp_path):
    with pytest.raises(InputError, match="--layout"):
        open_data(classes(tmp_path, "train/normal", "test/leeds", "test/york"))


@pytest.mark.parametrize("mask", ["tumorMask1.png", "1_lbl.png", "ann_dir/1.png", "1_labelIds.png"])
def test_other_names_of_masks(tmp_path, mask):
    save(tmp_path, mask, image=MASKS["grey"])
    assert [row.path for row in open_data(save(tmp_path, "1_img.png"))] == ["1_img.png"]


def test_grey_tissue_is_no_mask_and_numbered_objects_are(tmp_path):
    objects = np.arange(144, dtype=np.uint8).reshape(12, 12).repeat(4, 0).repeat(4, 1)
    save(tmp_path, "labelled/a_mask.png", image=Image.fromarray(objects))
    save(tmp_path, "labelled/a.png", image=TISSUE.convert("L"))
    assert [row.path for row in open_data(tmp_path)] == ["labelled/a.png"]


@pytest.mark.parametrize("name", ["mask_study_{}", "annotations/{}"])
@pytest.mark.parametrize("tag", ["mask", "cls"])
def test_patches_and_masks_that_share_a_word(tmp_path, name, tag):
    stems = [name.format(number) for number in range(6)]
    save(tmp_path, *(f"{stem}_{tag}.png" for stem in stems), image=MASKS["grey"])
    patches = [f"{stem}.png" for stem in stems]
    assert [row.path for row in open_data(save(tmp_path, *patches))] == patches
