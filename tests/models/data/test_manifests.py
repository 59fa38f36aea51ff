import csv
import io
import os
import time
import tracemalloc
import unicodedata
import uuid
import zipfile
from contextlib import suppress
from dataclasses import replace
from resource import RUSAGE_SELF, getrusage

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcir.data import Declared, Labels, Limits, Manifest, Row, open_data
from pcir.errors import ImageError, InputError
from pcir.imaging.decode import read_image

CLEAN = """\
path,site,label,slide,patient,split
tiles/a.png,Radboud,0,007,12,train
tiles/b.png,Radboud,1,7,12,train
tiles/c.png,Zürich,,,40,test
"""
CELLS = [line.split(",") for line in CLEAN.splitlines()]
HEADER, BODY = CLEAN.split("\n", 1)


def clean_rows(folder):
    return [
        Row("tiles/a.png", f"{folder}/tiles/a.png", "radboud", False, "007", "12", "train"),
        Row("tiles/b.png", f"{folder}/tiles/b.png", "radboud", True, "7", "12", "train"),
        Row("tiles/c.png", f"{folder}/tiles/c.png", "zürich", None, "40", "40", "test"),
    ]


def manifest(folder, content, name="m.csv", **declared):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return open_data(folder / name, Declared(**declared))


def workbook(rows, edit=lambda book: None):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append([cell or None for cell in row])
    edit(book)
    book.save(buffer)
    return buffer.getvalue()


def parquet(**columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


def as_people_format_it(book):
    sheet = book.active
    sheet["D2"], sheet["C2"], sheet["C3"] = 7, 0, True
    sheet["D2"].number_format = "000"
    sheet.merge_cells("B2:B3")
    sheet["ZZ90000"].number_format = "0.00"
    book.create_sheet("Notes", 0)["A1"] = "Scanned in May"


TYPED_PARQUET = parquet(
    path=["tiles/a.png", "tiles/b.png", "tiles/c.png"],
    site=pa.array(["Radboud", "Radboud", "Zürich"]).dictionary_encode(),
    label=[False, True, None],
    slide=["007", "7", None],
    patient=[12.0, 12.0, 40.0],
    split=["train", "train", "test"],
    embedding=[[0.5], [0.5], [0.5]],
)
FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in CELLS),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "decomposed accent": unicodedata.normalize("NFD", CLEAN),
    "header case": f"{HEADER.upper()}\n{BODY}",
    **{n: CLEAN.replace("site", n) for n in ["Environment", "hospital", "center", "centre"]},
    "other names": f"File Name,Site,Label,slide_id,Patient ID,split\n{BODY}",
    "title": f"Patches; May, second batch\nFile,export.csv\n\n{CLEAN}",
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "pandas index": "".join(f"{i or ''},{','.join(row)}\n" for i, row in enumerate(CELLS)),
    "joined files": CLEAN.replace("tiles/c", f"\ufeff{HEADER}\ntiles/c"),
    "comment": CLEAN.replace("tiles/c", "# Rescanned\ntiles/c"),
    "comment with a comma": CLEAN.replace("tiles/c", "# Rescanned, in May\ntiles/c"),
    "total": CLEAN + "Total,,1,,,\n",
    "row commented out": CLEAN.replace("tiles/c", "# tiles/x.png,Utrecht,0,1,1,train\ntiles/c"),
    "numbered rows": "".join(f"# {i or ''},{','.join(row)}\n" for i, row in enumerate(CELLS)),
    "noted rows": "".join(
        f"{'# ok' if i else 'note'},{','.join(r)}\n" for i, r in enumerate(CELLS)
    ),
    "words": CLEAN.replace(",0,", ",Normal,").replace(",1,", ",Tumour,"),
    "negation": CLEAN.replace(",0,", ",non-tumor,"),
    "floats": CLEAN.replace(",0,", ",0.0,").replace(",1,", ",1.0,").replace(",12,", ",12.0,"),
    "decimal comma": CLEAN.replace(",", ";").replace(";1;", ";1,0;"),
    "numpy floats": CLEAN.replace(",1,", ",1.000000e+00,"),
    "R's NA": CLEAN.replace(",,,", ",NA,NA,"),
    "split spellings": CLEAN.replace("train", "Training").replace("test", "TEST"),
    "xlsx": workbook([["Patches"], [], *CELLS]),
    "formatted xlsx": workbook(CELLS, as_people_format_it),
    "parquet": TYPED_PARQUET,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_rows(tmp_path, form):
    dataset = manifest(tmp_path, FORMS[form])
    assert list(dataset) == list(dataset) == clean_rows(tmp_path)


def test_backslashes_find_the_file_and_stay_in_the_name(tmp_path):
    expected = [replace(row, path=row.path.replace("/", "\\")) for row in clean_rows(tmp_path)]
    assert list(manifest(tmp_path, CLEAN.replace("/", "\\"))) == expected


def test_an_accent_finds_its_file_in_either_spelling(tmp_path):
    (tmp_path / "e\u0301.png").touch()
    (row,) = manifest(tmp_path, "path\n\u00e9.png")
    assert os.path.samefile(row.image, tmp_path / "e\u0301.png")  # noqa: PTH121


def test_paths_are_absolute_or_relative_to_the_manifest(tmp_path, monkeypatch):
    (tmp_path / "m.csv").write_text("path\nwith, a comma.png\n/scans/b.png\n")
    monkeypatch.chdir(tmp_path)
    first, second = open_data("m.csv")
    assert first == Row("with, a comma.png", f"{tmp_path}/with, a comma.png")
    assert second.image == "/scans/b.png"
    with pytest.raises(ImageError, match="no such file"):
        read_image(first.image)


def test_the_description_says_what_was_used_and_what_was_not(tmp_path):
    dataset = manifest(tmp_path, "path,Hospital,stain\na.png,Zürich,1\n")
    assert dataset.description == (
        f'{tmp_path}/m.csv: a manifest of 1 row with path, site (from "Hospital"); '
        'not used: "stain"'
    )


def test_a_column_called_site_wins_over_its_other_names(tmp_path):
    (row,) = manifest(tmp_path, "path,hospital,site\na.png,Utrecht,scanner 2")
    assert row.site == "scanner 2"


def test_a_formula_gives_its_saved_result(tmp_path):
    uncalculated = zipfile.ZipFile(io.BytesIO(workbook([["path", "label"], ["a.png", "=2-1"]])))
    with zipfile.ZipFile(tmp_path / "m.xlsx", "w") as saved:
        for name in uncalculated.namelist():
            part = (
                uncalculated.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            )
            saved.writestr(name, part.replace(b"<v></v>", b"<v>1</v>"))
    assert [row.label for row in open_data(tmp_path / "m.xlsx")] == [True]


MISTAKES = {
    "label": (
        "Title\n\npath,label\na.png,0\n\nb.png,maybe\n",
        'line 6: label "maybe" is neither normal nor anomalous. Use 0/1',
    ),
    "line after a long note": ('path,label,note\na,0,"x\ny"\nb,2,\n', 'line 4: label "2"'),
    "minus one": ("path,label\na.png,-1\n", 'line 2: label "-1"'),
    "no path": ("path,label\n,1\n", "line 2: the path is empty"),
    "no header": ("a.png,0\n", 'no column "path". Found: "a.png", "0"'),
    "two sites": ("path,hospital,centre\n", '"hospital", "centre" could each be the site'),
    "two labels": ("path,label,Label\n", '"label", "Label" could each be the label'),
    "site typo": ("path,site\na,St Mary's\nb,St. Marys\n", 'line 3: site "st. marys" is spelled'),
    "extra value": ("path,site\na.png,Leeds, UK\n", "line 2: 3 values under 2 headings"),
    "open quote": ('path,label\na,0\n"b,0\nc,1\n', "line 3: a quotation mark is unclosed"),
    "swallowed row": ('path,slide\na,"1\nb,2"\n', "line 2: slide .* runs over several lines"),
    "rounded id": ("path,slide\na.png,1.23E+11\n", 'line 2: slide "1.23E.11" .* rounded'),
    "failed formula": ("path,slide\na.png,#REF!\n", 'line 2: "#REF!" is a formula that failed'),
    "long site": (f"path,site\na,{'x' * 101}\n", "line 2: site .* over the limit of 100"),
    "escape in a site": ("path,site\na,\x1b[2J\n", "line 2: site .* control character"),
    "dots as a site": ("path,site\na,..\n", "line 2: site .* only dots"),
    "diagnosis of no slide": ("path,slide_label\na,1\n", "line 2: there is a slide_label, but no"),
    "two diagnoses": ("path,slide,slide_label\na,s,1\nb,s,0\n", 'line 3: slide "s" has another'),
    "no rows": ("path,label\n", "a header and no rows"),
    "empty": ("", "is empty"),
    "stray NUL": ("path,site\nsome/patch.png,Lee\0ds\n", "line 2 is not text in UTF-8"),
    "binary": (b"\x1f\x8b\x08\0\0\0", "a compressed file. Unpack it"),
    "old excel": (b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as xlsx or CSV"),
    "cut xlsx": (workbook(CELLS)[:900], "damaged"),
    "uncalculated": (workbook([["path", "slide"], ["a", "=A2"]]), 'row 2: "=A2" is a formula'),
    "two sheets": (workbook(CELLS, lambda b: b.copy_worksheet(b.active)), "2 sheets that could"),
    "cut parquet": (TYPED_PARQUET[:-20], "truncated or damaged Parquet"),
    "parquet label": (parquet(path=["a", "b"], label=[1, 3]), 'row 2: label "3"'),
    "nested path": (parquet(path=[["a"]]), 'column "path" holds list'),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_are_named_on_opening(tmp_path, mistake):
    content, message = MISTAKES[mistake]
    with pytest.raises(InputError, match=rf"m\.csv.*{message}"):
        manifest(tmp_path, content)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_rows_are_not_held_in_memory(tmp_path, kind):
    def peak(count):
        paths = [f"tiles/{index:0100}.png" for index in range(count)]
        content = parquet(path=paths) if kind == "parquet" else "\n".join(["path", *paths]).encode()
        tracemalloc.start()
        try:
            assert sum(1 for _ in manifest(tmp_path, content)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30_000) < 1.2 * peak(12_000)


EDITS = st.lists(
    st.tuples(st.integers(0, 5000), st.integers(0, 3), st.binary(max_size=3)), max_size=4
)


@pytest.mark.parametrize("form", ["title", "quoted", "formatted xlsx", "parquet"])
@given(EDITS, st.none() | st.integers(0, 6000), st.booleans())
def test_damaged_files_give_entries_or_an_input_error(tmp_path_factory, form, edits, cut, slides):
    """Bytes are replaced, dropped and inserted, and the file may be cut short."""
    content = FORMS[form]
    data = bytearray(content.encode() if isinstance(content, str) else content)
    for position, length, value in edits:
        data[position % len(data) : position % len(data) + length] = value
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_bytes(data if cut is None else data[: cut % len(data)])
    started, peak_kb = time.process_time(), getrusage(RUSAGE_SELF).ru_maxrss
    with suppress(InputError):
        entries = list(Manifest(path, labels=Labels(), of_slides=slides))
        assert all(facts["site"] and (path or facts["slide"]) for _, path, facts in entries)
    assert time.process_time() - started < 10
    assert getrusage(RUSAGE_SELF).ru_maxrss - peak_kb < 200_000


NAMES = st.text(st.characters(categories=["L", "N"], include_characters=",;|\"' =-"), max_size=9)


@given(st.lists(NAMES, min_size=1, max_size=5), st.sampled_from(",;\t|"), st.booleans())
def test_any_names_come_back_as_they_were_written(tmp_path_factory, names, delimiter, has_mark):
    path = tmp_path_factory.getbasetemp() / "names.csv"
    rows = [(f"p{name}.png", f"s{name}s") for name in names]
    with path.open("w", encoding="utf-8-sig" if has_mark else "utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("path", "slide"), *rows])
    assert [(written, facts["slide"]) for _, written, facts in Manifest(path)] == rows


def test_a_table_of_slides_needs_no_path(tmp_path):
    (tmp_path / "m.csv").write_text("case_id,slide_id,label\n007,0042,grade II\nTotal,1,\n")
    ((_, path, facts),) = table = Manifest(tmp_path / "m.csv", of_slides=True)
    assert (path, facts["patient"], facts["slide"]) == ("", "007", "0042")
    assert (facts["diagnosis"], table.skipped) == ("grade II", {3: "totals"})
    with pytest.raises(InputError, match=r'no column "path".*--slide-folder'):
        open_data(tmp_path / "m.csv")


def test_too_many_rows_are_refused_before_any_is_parsed(tmp_path):
    (tmp_path / "m.csv").write_bytes(b"path\n" + b"\xff\n" * 1_000_001)
    with pytest.raises(InputError, match="over 1,000,000 lines"):
        Manifest(tmp_path / "m.csv", limits=Limits(max_rows=1_000_000))


def test_a_real_manifest_agrees_with_its_folder(real_data):
    listed = {(r.image, r.site, r.label) for r in open_data(real_data / "pcam/valid.csv")}
    found = {(r.image, r.site, r.label) for r in open_data(real_data / "pcam/valid")}
    assert len(listed) == 978 + 840 + 462 + 567
    assert listed == found


def test_a_path_may_begin_like_a_comment(tmp_path):
    (tmp_path / "# 1.png").touch()
    dataset = manifest(tmp_path, "path,label\n# 1.png,0\n# gone.png,0\n# A note\nb.png,1\n")
    assert [row.path for row in dataset] == ["# 1.png", "b.png"]
    assert dataset.description.endswith("comment lines passed over: 2")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("site", "encoding", "line"),
    [
        ("Győr", "cp1250", 2002),
        ("İzmir", "cp1254", 2002),
        ("São Paulo", "cp1252", 2002),
        ("東京", "shift_jis", 2002),
        ("Zürich", "utf-16", 1),
        ("Leeds", "utf-16-le", 1),
    ],
)
def test_another_encoding_is_declared_or_refused(tmp_path, site, encoding, line, ending):
    content = ending.join(["path,site", *["a.png,x"] * 2000, f"b.png,{site}"]).encode(encoding)
    with pytest.raises(InputError, match=f"line {line} is not text in UTF-8.*--encoding"):
        manifest(tmp_path, content)
    assert list(manifest(tmp_path, content, encoding=encoding))[-1].site == site.casefold()


def test_ids_that_parquet_holds_as_doubles_or_uuids_are_read_in_full(tmp_path):
    slide = uuid.UUID(int=7)
    ids = {"patient": [20240012345.0], "slide": pa.array([slide.bytes], pa.uuid())}
    pq.write_table(pa.table({"path": ["a.png"], **ids}), tmp_path / "ids.parquet")
    [row] = open_data(tmp_path / "ids.parquet")
    assert (row.patient, row.slide) == ("20240012345", str(slide))


def test_a_parquet_footer_with_a_wrong_column_type_is_refused(tmp_path):
    """Arrow aborts the process if it is asked for such a column's metadata."""
    buffer = io.BytesIO()
    pq.write_table(pa.table({"path": [b"a.png"]}), buffer, store_schema=False)
    data = buffer.getvalue()
    at = data.index(b"\x15\x0c", data.index(b"schema")) + 1  # The column's type, BYTE_ARRAY.
    with pytest.raises(InputError, match="damaged Parquet"):
        manifest(tmp_path, data[:at] + b"\0" + data[at + 1 :])
