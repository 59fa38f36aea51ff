"""Which rows a model or a threshold may take as normal."""

import json

import numpy as np
import pytest
from PIL import Image

from pcir.data import Declared, open_data, select_for_fitting
from pcir.errors import InputError

STACK = np.zeros((2, 16, 16, 3), np.uint8)
TILES = {"s/slide.json": json.dumps({"mpp": 1, "tile_size": 96}), "s/0_0.png": ""}


def fitted(folder, files, can_screen=False, **options):
    """Write files, or a manifest's text, and take the folder as DATA."""
    for name, content in ({"manifest.csv": files} if isinstance(files, str) else files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_text(content)
        elif isinstance(content, np.ndarray):
            Image.fromarray(content).save(folder / name)
        else:
            np.savez(folder / name, **content)
    declared = Declared(**options)
    return select_for_fitting(open_data(folder, declared), declared, can_screen=can_screen)


@pytest.mark.parametrize(
    "files",
    [
        "path\na.png\n",
        ",path,site,slide,patient,x,y,label,\n0,a.png,leeds,s,p,0,0,,\n",
        {"a.png": ""},
        {"patient_1/images/a.png": ""},
        {"a.png": "", "out.csv": "", "out.csv.provenance.json": ""},
        {"a.npz": {"images": STACK, "x": [0, 1], "y": [0, 1]}},
    ],
    ids=str,
)
def test_patches_are_normal_where_nothing_could_be_a_label(tmp_path, files):
    assert {row.label for row in fitted(tmp_path, files)} == {False}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("path,has_mets,Befund\na,1,ja\n", '"has_mets", "Befund".*--columns label=HEADING'),
        ("path,\na,tumor\n", '"column 2"'),
        ("path,case\na,case\nb,control\n", '"case"'),
        ("path,label\na,unknown\n", 'only "unknown"'),
        ("path,label,split\na,,train\nb,1,test\n", "None of the 1 patches has a label"),
        ({"leeds/a.png": "", "york/a.png": ""}, '"leeds", "york".*--layout'),
        ({"unlabelled/a.png": ""}, '"unlabelled"'),
        ({"a.png": "", "labels.csv": ""}, '"labels.csv"'),
        ({"a.npz": {"images": STACK, "has_mets": [0, 1]}}, '"has_mets"'),
        ({"a.png": "", "a_mask.png": STACK[0]}, '"a_mask.png"'),
        ({"images/a.png": "", "masks/a.png": STACK[0]}, '"masks/a.png"'),
        ({"a.npz": {"images": STACK, "masks": STACK[..., 0]}}, '"masks"'),
        ({"a.npz": {"images": STACK}, "masks.npz": {"all": STACK}}, '"masks.npz"'),
        ({"a.npz": {"images": STACK, "coords": [[0, 0], [0, 1]]}}, "never assumed"),
        ({**TILES, "manifest.csv": "path,slide\ns/0_0.png,s\n"}, "never assumed"),
    ],
    ids=str,
)
def test_what_could_be_tumour_is_normal_only_if_declared(tmp_path, files, message):
    with pytest.raises(InputError, match=f"{message}.*--all-normal"):
        fitted(tmp_path, files)
    assert {row.label for row in fitted(tmp_path, files, all_normal=True)} == {False}


def test_a_level_below_the_layout_could_be_the_label(tmp_path):
    with pytest.raises(InputError, match='--layout does not reach the folders "mets"'):
        fitted(tmp_path, {"leeds/mets/a.png": ""}, layout="site")
    assert [row.label for row in fitted(tmp_path, {}, layout="site/_")] == [False]


def test_a_folder_named_tumour_is_not_normal(tmp_path):
    with pytest.raises(InputError, match='named "tumour"'):
        fitted(tmp_path / "tumour", {"a.png": ""})


@pytest.mark.parametrize(("columns", "labels"), [("label=mets", [True]), ("label=", [False])])
def test_columns_settle_an_unread_heading(tmp_path, columns, labels):
    assert [row.label for row in fitted(tmp_path, "path,mets\na,1\n", columns=columns)] == labels


def test_where_data_has_any_label_the_other_rows_are_unknown_and_counted(tmp_path):
    text = "path,slide,label,slide_label,note\na,1,0,,\nb,1,,,\nc,2,,normal,\nd,3,,tumor,\n"
    dataset = fitted(tmp_path, text)
    found = [(row.label, row.slide_label) for row in dataset]
    assert found == [(False, None), (None, None), (False, False), (None, True)]
    assert dataset.description.endswith("label unknown: 1 of 4")
    with pytest.raises(InputError, match="--all-normal contradicts DATA, which calls d"):
        fitted(tmp_path, text, all_normal=True)


def test_undiagnosed_tiles_go_to_a_caller_that_screens_them(tmp_path):
    files = {**TILES, "manifest.csv": "path,slide\ns/0_0.png,s\n"}
    assert [row.label for row in fitted(tmp_path, files, can_screen=True)] == [None]


def test_rows_that_a_reviewer_chose_are_marked(tmp_path):
    text = "path,label,sampling\na,0,Selected\nb,0,random\nc,0,complete\n"
    assert [row.is_selected for row in fitted(tmp_path, text)] == [True, False, False]
