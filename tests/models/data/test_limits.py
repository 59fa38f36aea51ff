"""Small files that would unpack to any size, and the limits that a job adds."""

import io
import zipfile

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pcir.data import Limits, open_data
from pcir.errors import InputError

LONG = "a" * 2**20


def workbook(path, old, new):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.active["A1"], book.active["A2"] = "path", "a.png"
    book.save(buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
        for name in source.namelist():
            out.writestr(name, source.read(name).replace(old, new))


def merged_to_the_last_cell(path):
    merged = b'<mergeCells><mergeCell ref="B2:XFD1048576"/></mergeCells>'
    workbook(path, b"</sheetData>", b"</sheetData>" + merged)


def rows_to_the_last_column(path):
    rows = b"".join(b'<row r="%d"><c r="XFD%d"><v>1</v></c></row>' % (n, n) for n in range(3, 999))
    workbook(path, b"</sheetData>", rows + b"</sheetData>")


def a_row_far_down(path):
    workbook(path, b"</sheetData>", b'<row r="2000000000"></row></sheetData>')


def endless_styles(path):
    workbook(path, b"</styleSheet>", b" " * 2**23 + b"</styleSheet>")


def many_members(path):
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(100):
            archive.writestr(f"{number:060000}", b"")


def one_long_path_repeated(path):
    paths = pa.DictionaryArray.from_arrays([0] * 4096, ["a.png", LONG])
    pq.write_table(pa.table({"path": paths}), path, compression="zstd", store_schema=False)


def long_paths_as_differences(path):
    table = pa.table({"path": pa.chunked_array([pa.array([LONG])] * 100)})
    pq.write_table(table, path, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")


def a_long_line(path):
    path.write_text(f"path\n{'a,' * 2**20}")


def a_long_first_line(path):
    path.write_text(LONG * 2)


def many_columns(path):
    path.write_text("path" + ",a" * 20_000)


def a_long_cell(path):
    path.write_text(f"path,site\na.png,{'a' * 5000}")


def deep_folders(path):
    path.joinpath(*"d" * 70).mkdir(parents=True)


def links_that_double(path):
    for level in range(30):
        (path / str(level)).mkdir(parents=True)
        for name in "ab":
            (path / str(level) / name).symlink_to(path / str(level + 1))


def countless_patches_h5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (10**10, 96, 96, 3), np.uint8, chunks=(1, 96, 96, 3))


def one_huge_chunk_h5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (10**5, 96, 96, 3), np.uint8, chunks=(10**5, 96, 96, 3))


def one_huge_array_npz(path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**5, 96, 96, 3)}
    with zipfile.ZipFile(path, "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)


BOMBS = [
    merged_to_the_last_cell,
    rows_to_the_last_column,
    a_row_far_down,
    endless_styles,
    many_members,
    one_long_path_repeated,
    long_paths_as_differences,
    a_long_line,
    a_long_first_line,
    many_columns,
    a_long_cell,
    deep_folders,
    links_that_double,
    countless_patches_h5,
    one_huge_chunk_h5,
    one_huge_array_npz,
]


@pytest.mark.parametrize("write", BOMBS)
def test_input_past_a_limit_is_refused_by_that_limit(tmp_path, write):
    write(path := tmp_path / f"data.{write.__name__.rpartition('_')[2]}")
    with pytest.raises(InputError, match="the limit") as refusal:
        open_data(path)
    assert "damaged" not in str(refusal.value)
    assert len(str(refusal.value)) < 500


@pytest.fixture
def data(tmp_path):
    (tmp_path / "in/folder").mkdir(parents=True)
    paths = [f"{number}.png" for number in range(5)]
    for path in paths:
        (tmp_path / "in/folder" / path).touch()
    (tmp_path / "in/m.csv").write_text("\n".join(["path", *paths]))
    pq.write_table(pa.table({"path": paths}), tmp_path / "in/m.parquet")
    np.save(tmp_path / "in/a.npy", np.zeros((5, 8, 8, 3), np.uint8))
    return tmp_path / "in"


@pytest.mark.parametrize("name", ["folder", "m.csv", "m.parquet", "a.npy"])
def test_a_job_limits_rows_and_can_be_cancelled(data, name):
    def cancel():
        raise KeyboardInterrupt

    dataset = open_data(data / name, limits=Limits(max_rows=5))
    assert len(list(dataset)) == dataset.size == 5
    with pytest.raises(InputError, match="over 3 "):
        open_data(data / name, limits=Limits(max_rows=3))
    with pytest.raises(KeyboardInterrupt):
        open_data(data / name, limits=Limits(check_cancelled=cancel))


def test_a_job_stays_in_its_folders(data, tmp_path):
    limits = Limits(allows=lambda path: data.joinpath(path).resolve().is_relative_to(data))
    (tmp_path / "secret.csv").write_text("path\na.png\n")
    (data / "link.csv").symlink_to(tmp_path / "secret.csv")
    (data / "folder/up").symlink_to(tmp_path)
    for outside in (data / "link.csv", data / "folder", data / "../secret.csv", "memory://a.csv"):
        with pytest.raises(InputError, match="outside the folders"):
            open_data(outside, limits=limits)
