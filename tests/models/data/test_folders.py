import os

import pytest

from pcir.data import Row, open_data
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
    dataset = open_data(tree(tmp_path, path), layout=layout)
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
        (["0/a.png", "leeds/a.png"], None, '"leeds" looks like a site.*--layout'),
        (["leeds/s1/normal/a.png"], None, '"leeds/s1/normal" is not .*--layout'),
        (["normal/s1/a.png"], None, '"normal/s1" is not .*--layout'),
        (["stroma/a.png"], "label", 'label "stroma" is neither'),
        (["leeds/a.png"], "site/label", "depth 1, but --layout site/label puts them at depth 2"),
        (["leeds/a.png"], "town", '"town" is unknown'),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, paths, layout, message):
    with pytest.raises(InputError, match=message):
        open_data(tree(tmp_path, *paths), layout=layout)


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
        open_data(tree(tmp_path, "a.svs", "a.csv") / name, layout=layout)


def test_a_manifest_at_the_top_speaks_for_the_folder(tmp_path):
    tree(tmp_path, "slide-1/a.png")
    (tmp_path / "manifest.csv").write_text("path,site,slide\nslide-1/a.png,leeds,1\n")
    assert [(row.site, row.slide) for row in open_data(tmp_path)] == [("leeds", "1")]
    assert [row.slide for row in open_data(tmp_path, layout="slide")] == ["slide-1"]


def test_a_table_beside_the_images_is_named_as_unread(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "labels.csv").write_text("path,label\na.png,tumor\n")
    assert 'not read: "labels.csv"' in open_data(tmp_path).description
    assert "not read" not in open_data(tmp_path, labels=False).description
