"""The files that a slide is read together with."""

import pytest

from pcir import InputError
from pcir_serving.jobs.confinement import AllowedRoots

DICOM = bytes(128) + b"DICM"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root/a").mkdir(parents=True)
    (tmp_path / "private.dat").write_bytes(DICOM)
    return tmp_path / "root"


def mirax(root, name):
    (root / "a.mrxs").touch()
    (root / "a/Slidedat.ini").write_text(f"[DATAFILE]\r\nFILE_COUNT = 1\r\nFILE_0 = {name}\r\n")
    return root / "a.mrxs"


def hamamatsu(root, name):
    (root / "a/any.tif").write_text(f"[Virtual Microscope Specimen]\nImageFile(0,1)={name}\n")
    return root / "a/any.tif"


@pytest.mark.parametrize("write", [mirax, hamamatsu])
def test_an_index_may_name_only_files_inside(root, write):
    roots = AllowedRoots([root])
    roots.check_slide(write(root, "Data0000.dat"))
    (root / "a/a link").symlink_to(root.parent / "private.dat")
    for name in ("../../private.dat", "/../../private.dat", "a link", r"a\slink"):
        with pytest.raises(InputError, match="leads outside"):
            roots.check_slide(write(root, name))


def test_a_mirax_folder_may_not_be_a_link_out(root):
    (root / "b.mrxs").touch()
    (root / "b").symlink_to(root.parent)
    with pytest.raises(InputError, match="leads outside"):
        AllowedRoots([root]).check_slide(root / "b.mrxs")


def test_a_dicom_file_may_not_lie_beside_a_link_out(root):
    (root / "a/1").write_bytes(DICOM)
    AllowedRoots([root]).check_slide(root / "a/1")
    (root / "a/.2").symlink_to(root.parent / "private.dat")
    for path in (root / "a/1", root / "a"):
        with pytest.raises(InputError, match="leads outside"):
            AllowedRoots([root]).check_slide(path)
