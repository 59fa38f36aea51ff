import contextlib
import gzip
import io
import stat
import tarfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcir import InputError
from pcir_serving.jobs.archives import unpack
from pcir_serving.settings import MIB, Settings
from tests.serving.calls import zipped

SETTINGS = Settings(max_job_files=20, max_job_mib=32)
FILES = {"a/1.png": b"first" * 200, "a/2.png": b"second", "3.png": b""}


def tarred(files, **facts):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            for fact, value in {"size": len(data), **facts}.items():
                setattr(member, fact, value)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def gzipped(files):
    return gzip.compress(tarred(files), 1, mtime=0)


def zipped_link():
    member = zipfile.ZipInfo("link")
    member.external_attr = stat.S_IFLNK << 16
    return zipped({member: ".."})


def unpacked(folder, archive, settings=SETTINGS):
    (folder / "upload").write_bytes(archive)
    unpack(folder / "upload", folder / "out", settings, lambda: None)
    files = (file for file in (folder / "out").rglob("*") if file.is_file())
    return {file.relative_to(folder / "out").as_posix(): file.read_bytes() for file in files}


@pytest.mark.parametrize("pack", [zipped, tarred, gzipped])
def test_each_kind_is_unpacked(tmp_path, pack):
    assert unpacked(tmp_path, pack(FILES)) == FILES


@pytest.mark.parametrize("pack", [zipped, gzipped])
@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (lambda _: {"../escaped": b""}, "leads out"),
        (lambda _: {"a\\..\\..\\escaped": b""}, "leads out"),
        (lambda folder: {f"{folder}/escaped": b""}, "leads out"),
        (lambda _: {"a": b"", "./a": b""}, "twice"),
        (lambda _: {"a": b"", "a/b": b""}, "twice"),
        (lambda _: {"a" * 300: b""}, "too long"),
        (lambda _: {"a/" * 40 + "b": b""}, "deep"),
        (lambda _: {str(n): b"" for n in range(21)}, "over 20 members"),
        (lambda _: {f"{n}/a/b/c": b"" for n in range(10)}, "over 20 members"),
        (lambda _: {"bomb": bytes(30 * MIB)}, "100 times"),
    ],
)
def test_refused_contents(tmp_path, pack, files, reason):
    with pytest.raises(InputError, match=reason):
        unpacked(tmp_path, pack(files(tmp_path)))
    assert {entry.name for entry in tmp_path.iterdir()} == {"upload"}


@pytest.mark.parametrize(
    ("archive", "reason"),
    [
        (zipped_link, "link"),
        (lambda: tarred({"a": b""}, type=tarfile.SYMTYPE, linkname=".."), "link"),
        (lambda: tarred({"a": b""}, type=tarfile.LNKTYPE, linkname="../upload"), "link"),
        (lambda: tarred({"a": b""}, type=tarfile.FIFOTYPE), "device"),
        (lambda: tarred({"a": b""}, pax_headers={"comment": "x" * MIB}), "too large"),
        (lambda: zipped({f"{n:060000}": b"" for n in range(20)}), "too large"),
        (lambda: zipped(FILES, zipfile.ZIP_LZMA), "plain zip"),
        (lambda: tarred(FILES)[:1536], "truncated"),
        (lambda: tarred({"a": bytes(33 * MIB)}), "limit of 32 MiB"),
    ],
)
def test_refused_archives(tmp_path, archive, reason):
    with pytest.raises(InputError, match=reason):
        unpacked(tmp_path, archive())


def test_a_zip_past_a_limit_is_refused_before_any_member_is_read(tmp_path):
    def unexpected():
        raise AssertionError("a member was read")

    # The count that its end record declares is not to be trusted.
    many = zipped({str(n): b"" for n in range(21)}).replace(b"\x15\0\x15\0", b"\1\0\1\0")
    large = zipped({"a": b"", "b": bytes(33 * MIB)})
    for archive, reason in [(many, "over 20 members"), (large, "100 times")]:
        (tmp_path / "upload").write_bytes(archive)
        with pytest.raises(InputError, match=reason):
            unpack(tmp_path / "upload", tmp_path / "out", SETTINGS, unexpected)


@pytest.mark.parametrize("pack", [zipped, tarred, gzipped])
def test_an_archive_past_a_limit_is_refused_before_a_file_is_written(tmp_path, pack):
    def check_nothing_written():
        assert list(tmp_path.glob("*/*")) == []

    many = {f"{n:0120}": b"a" for n in range(21)}  # In a tar, a long name has a header of its own.
    large = {"a": b"a", "b": bytes(9 * MIB), "c": bytes(24 * MIB)}
    for files, reason in [(many, "over 20 members"), (large, "unpacks to over")]:
        (tmp_path / "upload").write_bytes(pack(files))
        with pytest.raises(InputError, match=reason):
            unpack(tmp_path / "upload", tmp_path / "out", SETTINGS, check_nothing_written)
    many.popitem()
    assert unpacked(tmp_path, pack(many)) == many


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tars_member_of_over_8_gib_is_refused_by_its_header(tmp_path, format):
    member = tarfile.TarInfo("a")
    member.size = 2**34
    with pytest.raises(InputError, match="unpacks to over"):
        unpacked(tmp_path, member.tobuf(format))


def test_a_zip64_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 2)
    archive = zipped(FILES)
    assert b"PK\x06\x06" in archive
    without_count = archive[:-14] + b"\xff" * 4 + archive[-10:]
    assert unpacked(tmp_path, without_count) == FILES


@pytest.mark.parametrize("pack", [zipped, tarred, gzipped])
@given(place=st.integers(0, 3000), byte=st.integers(0, 255), is_cut=st.booleans())
def test_damage_is_an_input_error_or_loses_no_file(tmp_path_factory, pack, place, byte, is_cut):
    archive = bytearray(pack(FILES))
    place %= len(archive)
    archive[place:] = b"" if is_cut else bytes([byte]) + archive[place + 1 :]
    with contextlib.suppress(InputError):
        assert len(unpacked(tmp_path_factory.mktemp("damaged"), archive)) == len(FILES)
