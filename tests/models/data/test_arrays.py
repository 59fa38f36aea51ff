import pickle

import h5py
import numpy as np
import pytest

from pcir.data import Declared, open_data, select_for_fitting
from pcir.errors import ImageError, InputError
from pcir.imaging.decode import read_image
from tests.parser_race import raced

STACK = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), dtype=np.uint8)
COORDS = np.zeros((3, 2), int)


def write(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, *arrays.values())
    elif path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def pixels(dataset):
    return np.stack([read_image(pickle.loads(pickle.dumps(row.image))) for row in dataset])


@pytest.mark.parametrize("name", ["a.h5", "a.hdf5", "a.npy", "a.npz"])
@pytest.mark.parametrize("stored", [STACK, STACK.transpose(0, 3, 1, 2)], ids=["last", "first"])
def test_a_stack_gives_its_patches(tmp_path, name, stored):
    dataset = open_data(write(tmp_path / name, anything=stored))
    assert [row.path for row in dataset] == [f"{name}#{index}" for index in range(3)]
    assert np.array_equal(pixels(dataset), STACK)


def test_a_folder_of_clam_files_has_a_slide_for_each(tmp_path):
    for name in ("leeds/tumor/s1.h5", "york/normal/s2.h5"):
        write(tmp_path / name, imgs=STACK, coords=COORDS, masks=STACK)
    write(tmp_path / "york/normal/features.npy", features=np.zeros((3, 8)))
    dataset = open_data(tmp_path)
    facts = [(row.site, row.label, row.slide) for row in dataset]
    assert facts == [("leeds", True, "s1")] * 3 + [("york", False, "s2")] * 3
    assert sum(dataset.skipped.values()) == 1


def test_one_patch_in_each_file_or_array(tmp_path):
    for index, patch in enumerate(STACK):
        write(tmp_path / f"files/{index}.npy", patch=patch)
    write(tmp_path / "all.h5", **{f"tiles/{index}": patch for index, patch in enumerate(STACK)})
    (tmp_path / "m.csv").write_text("path\nfiles/0.npy\nall.h5#tiles/1\nfiles/2.npy\n")
    for data in ("files", "all.h5", "m.csv"):
        assert np.array_equal(pixels(open_data(tmp_path / data)), STACK)
    assert np.array_equal(read_image(tmp_path / "files/1.npy"), STACK[1])


def test_labels_and_splits_beside_the_patches(tmp_path):
    path = write(
        tmp_path / "a.npz",
        train_images=STACK[:2],
        train_labels=[[6], [8]],
        test_images=STACK[2:],
        test_labels=[[6]],
    )
    facts = [(row.path, row.split, row.label) for row in open_data(path, Declared(normal="6"))]
    assert facts == [
        ("a.npz#train_images/0", "train", False),
        ("a.npz#train_images/1", "train", True),
        ("a.npz#test_images/0", "test", False),
    ]
    with pytest.raises(InputError, match=r'a\.npz: label "6".*--normal'):
        open_data(path)
    assert len(list(open_data(path, labels=False))) == 3


def test_a_manifest_names_patches_in_a_stack(tmp_path):
    write(tmp_path / "a.h5", imgs=STACK)
    (tmp_path / "m.csv").write_text("path\na.h5#2\na.h5#0\n")
    assert np.array_equal(pixels(open_data(tmp_path / "m.csv")), STACK[[2, 0]])
    (tmp_path / "m.csv").write_text("path\na.h5#3\n")
    with pytest.raises(InputError, match=r"line 2.*names no single patch"):
        open_data(tmp_path / "m.csv")


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("a.h5", {"coords": COORDS}, r"Found: coords \(3, 2\).*only coordinates"),
        ("a.npz", {"features": np.zeros((3, 8))}, r"no colour patches.*features \(3, 8\)"),
        ("a.npy", {"x": np.array([{}], object)}, "pickled objects, which are never loaded"),
    ],
)
def test_a_file_without_patches_says_what_it_holds(tmp_path, name, arrays, message):
    for data in (write(tmp_path / name, **arrays), tmp_path):
        with pytest.raises(InputError, match=message):
            open_data(data)


def test_floats_are_rejected_by_their_cause(tmp_path):
    with pytest.raises(ImageError, match=r"float64.*Give uint8"):
        pixels(open_data(write(tmp_path / "a.npy", x=STACK / 255)))


@pytest.mark.parametrize("name", ["a.h5", "a.npy", "a.npz"])
def test_a_cut_file_is_refused(tmp_path, name):
    path = write(tmp_path / name, x=STACK)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="truncated"):
        open_data(path)


@pytest.mark.parametrize("name", ["images.npy", "images.npz"])
def test_another_threads_parsing_spoils_no_array_file(tmp_path, name):
    path = write(tmp_path / name, images=STACK)
    with raced():
        rows = list(open_data(path))
    with raced():
        assert np.array_equal(pixels(rows), STACK)


def test_another_threads_parsing_spoils_no_patch(tmp_path):
    path = write(tmp_path / "patch.npy", image=STACK[0])
    with raced():
        assert np.array_equal(read_image(path), STACK[0])


def test_labels_in_a_second_npy_file(tmp_path):
    write(tmp_path / "train_images.npy", images=STACK)
    write(tmp_path / "train_labels.npy", labels=np.array([0, 1, 0]))
    for data in (tmp_path, tmp_path / "train_images.npy"):
        assert [row.label for row in open_data(data)] == [False, True, False]


def test_an_array_file_of_masks_is_passed_over(tmp_path):
    write(tmp_path / "images.npy", images=STACK)
    write(tmp_path / "masks.npy", masks=np.zeros_like(STACK))
    dataset = open_data(tmp_path)
    assert np.array_equal(pixels(dataset), STACK)
    assert dataset.skipped == {"masks": 3}


@pytest.mark.parametrize("name", ["unlabeled_images", "masked_tiles", "values"])
def test_names_and_coordinates_that_say_nothing(tmp_path, name):
    path = write(tmp_path / "a.h5", **{name: STACK}, x=[0, 0, 1], y=[0, 1, 0])
    assert [(row.label, row.split) for row in open_data(path)] == [(None, None)] * 3


def test_pickled_labels_do_not_stop_scoring(tmp_path):
    path = write(tmp_path / "a.npz", images=STACK, labels=np.array(["normal"] * 3, object))
    assert np.array_equal(pixels(open_data(path, labels=False)), STACK)
    with pytest.raises(InputError, match=r"Save numbers, or `.astype\(str\)`"):
        open_data(path)


def test_a_slides_tiles_are_not_assumed_normal_where_a_manifest_names_them(tmp_path):
    write(tmp_path / "a.h5", imgs=STACK, coords=COORDS)
    (tmp_path / "m.csv").write_text("path\na.h5#0\n")
    with pytest.raises(InputError, match="never assumed to be normal"):
        select_for_fitting(open_data(tmp_path / "m.csv"), Declared())
