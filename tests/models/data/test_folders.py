import os
import tarfile

import pytest

from pcir.data import Declared, Row, open_data
from pcir.errors import InputError


def tree(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


@pytest.mark.parametrize(
    ("path", "layout", "read_as", "facts"),
    [
        ("a.PNG", None, "image", {}),
        ("Tumour/a.png", None, "label/image", {"label": True}),
        ("Leeds/a.png", None, "site/image", {"site": "leeds"}),
        ("Leeds/0/a.png", None, "site/label/image", {"site": "leeds", "label": False}),
        ("Training/good/a.png", None, "split/label/image", {"split": "train", "label": False}),
        ("site_2/0/a.png", None, "site/label/image", {"site": "site_2", "label": False}),
        ("Leeds/unlabelled/a.png", None, "site/label/image", {"site": "leeds"}),
        (
            "Leeds/007/tumor/a.png",
            "site/slide/label",
            "site/slide/label/image",
            {"site": "leeds", "slide": "007", "label": True},
        ),
        ("x/P1/more/a.png", "_/patient/image", "_/patient/image", {"slide": "P1", "patient": "P1"}),
    ],
)
def test_folder_names_become_facts(tmp_path, path, layout, read_as, facts):
    dataset = open_data(tree(tmp_path, path), Declared(layout=layout))
    assert list(dataset) == [Row(path, str(tmp_path / path), **facts)]
    assert dataset.description == f"{tmp_path}: a folder of 1 image, read as {read_as}"


def test_order_is_sorted_and_stray_files_are_passed_over(tmp_path):
    images = ["a/1.png", "a/2.tif", "b/1.jpeg"]
    strays = [
        ".DS_Store",
        "a/Thumbs.db",
        "a/._1.png",
        "__MACOSX/a/1.png",
        ".cache/x.png",
        "a/x.txt",
    ]
    dataset = open_data(tree(tmp_path, *reversed(images), *strays, "metadata.csv"))
    assert [row.path for row in dataset] == images
    assert dataset.description.endswith("other files passed over: 2")


def test_links_are_followed_but_not_in_circles(tmp_path):
    tree(tmp_path, "elsewhere/a.png", "data/leeds/b.png")
    (tmp_path / "data/york").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/leeds/up").symlink_to(tmp_path / "data")
    assert [row.path for row in open_data(tmp_path / "data")] == ["leeds/b.png", "york/a.png"]


def test_a_name_that_is_not_utf8_can_be_printed_and_opened(tmp_path):
    name = os.fsdecode(b"caf\xe9.png")
    assert list(open_data(tree(tmp_path, name))) == [Row(r"caf\xe9.png", str(tmp_path / name))]


def test_a_single_image(tmp_path):
    path = str(tree(tmp_path, "a.jpg") / "a.jpg")
    assert list(open_data(path)) == [Row(path, path)]


@pytest.mark.parametrize(
    ("paths", "layout", "message"),
    [
        (["notes.txt"], None, "holds no PNG"),
        (["normal/a.png", "leeds/a.png", "test/a.png"], None, '"leeds".*--layout'),
        (["0/a.png", "leeds/a.png"], None, '"0", "leeds" is not known.*--layout'),
        (["leeds/s1/normal/a.png"], None, '"s1" is not known.*--layout'),
        (["normal/s1/a.png"], None, '"s1" is not known.*--layout'),
        (["P12/a.png", "P13/a.png"], None, '"P12", "P13" is not known.*--layout'),
        (["P12/normal/a.png", "P13/tumor/a.png"], None, '"P12", "P13" is not known'),
        (["a\tb/normal/a.png"], None, "control character"),
        (["stroma/a.png"], "label", 'label "stroma" is neither'),
        (["leeds/a.png"], "site/label", "depth 1, but --layout site/label puts them at depth 2"),
        (["leeds/a.png"], "town", '"town" is unknown'),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, paths, layout, message):
    with pytest.raises(InputError, match=message):
        open_data(tree(tmp_path, *paths), Declared(layout=layout))


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("absent.csv", None, "does not exist"),
        ("a" * 300, None, "cannot be read|does not exist"),
        ("a.svs", None, "is a whole slide"),
        ("a.csv", "site", "--layout describes a folder"),
    ],
    ids=["absent", "too long", "slide", "layout of a file"],
)
def test_what_is_not_data_is_refused(tmp_path, name, layout, message):
    with pytest.raises(InputError, match=message):
        open_data(tree(tmp_path, "a.svs", "a.csv") / name, Declared(layout=layout))


NAMES = [f"{first}{last}" for first in ("de ", "van ", "le ") for last in "abcdefg"]


@pytest.mark.parametrize(("folders", "each"), [(6, 1), (8, 99), (21, 150)])
def test_folders_too_many_or_too_small_for_hospitals_stop_training(tmp_path, folders, each):
    tree(tmp_path, *(f"{name}/normal/{n}.png" for name in NAMES[:folders] for n in range(each)))
    with pytest.raises(InputError, match=r'"de a".*--layout patient/label'):
        open_data(tmp_path)
    assert {row.site for row in open_data(tmp_path, labels=False)} == {"default"}
    assert len({r.site for r in open_data(tmp_path, Declared(layout="site/label"))}) == folders


@pytest.mark.parametrize(("folders", "each"), [(2, 1), (5, 1), (8, 100)])
def test_other_words_are_sites_and_the_description_says_how_to_undo_that(tmp_path, folders, each):
    tree(tmp_path, *(f"{name}/normal/{n}.png" for name in NAMES[:folders] for n in range(each)))
    dataset = open_data(tmp_path)
    assert {row.site for row in dataset} == set(NAMES[:folders])
    assert dataset.description.endswith("are patients, give --layout patient/label)")
    assert "patients" not in open_data(tmp_path, Declared(layout="site/label")).description


def test_a_manifest_at_the_top_speaks_for_the_folder(tmp_path):
    tree(tmp_path, "slide-1/a.png")
    (tmp_path / "manifest.csv").write_text("path,site,slide\nslide-1/a.png,leeds,1\n")
    assert [(row.site, row.slide) for row in open_data(tmp_path)] == [("leeds", "1")]
    assert [row.slide for row in open_data(tmp_path, Declared(layout="slide"))] == ["slide-1"]


@pytest.mark.parametrize(
    ("data", "paths", "expected"),
    [
        ("", ["Leeds/a.png", "york/a.png"], ["leeds", "york"]),
        ("", ["2024/leeds/P12/a.png"], ["leeds"]),
        ("leeds", ["leeds/P12/a.png"], ["leeds"]),
        ("", ["0/a.png", "1/a.png"], ["0", "1"]),
        ("", ["york/normal/a.png"], ["york"]),
        ("", ["P12/a.png", "NORM/a.png"], ["default", "default"]),
    ],
)
def test_in_scoring_a_folder_named_as_a_bundles_site_is_that_site(tmp_path, data, paths, expected):
    dataset = open_data(tree(tmp_path, *paths) / data, labels=False, sites={"leeds", "0"})
    assert [row.site for row in dataset] == expected


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_shard_must_be_unpacked(tmp_path, mode):
    with tarfile.open(tmp_path / "000000.tar", mode) as shard:
        shard.add(tree(tmp_path, "0.jpg") / "0.jpg", "0.jpg")
    with pytest.raises(InputError, match=r"tar archive.*Unpack it"):
        open_data(tmp_path / "000000.tar")
