import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcir
from pcir.bundle import CALIBRATION, CARD, GRAPH, INDEX, open_bundle, write_bundle
from tests.toy import AT_CHANCE, write_toy_bundle


@pytest.fixture
def copy(toy_bundle, tmp_path):
    return shutil.copytree(toy_bundle, tmp_path / "bundle")


def edit_index(folder, **changes):
    index = folder / INDEX
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))


def rewrite(source, folder):
    bundle = open_bundle(source)
    return write_bundle(folder, bundle.metadata, bundle.calibration, bundle.contents())


def test_a_bundle_survives_being_read_and_written(toy_bundle, tmp_path):
    rewrite(toy_bundle, tmp_path / "again")
    before, after = (open_bundle(path).describe() for path in (toy_bundle, tmp_path / "again"))
    for described in (before, after):
        del described["created"], described["files"][CARD]  # The card holds the date.
    assert after == before


@pytest.mark.parametrize("name", [GRAPH, CALIBRATION])
def test_a_changed_file_is_refused_by_name(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-1])
    with pytest.raises(pcir.BundleError, match=f"{name} is damaged"):
        pcir.load(copy)


@pytest.mark.parametrize("name", [GRAPH, CALIBRATION, INDEX])
def test_a_missing_file_is_refused_by_name(copy, name):
    (copy / name).unlink()
    with pytest.raises(pcir.BundleError, match=name):
        pcir.load(copy)


def test_a_newer_format_asks_for_an_upgrade(copy):
    edit_index(copy, format_version=4, input_size="whatever it has become")
    with pytest.raises(pcir.BundleError, match=r"format 4.*Upgrade pcir"):
        pcir.load(copy)


def test_a_model_no_better_than_chance_needs_force(copy, synthetic_manifest, tmp_path):
    edit_index(copy, check=AT_CHANCE.model_dump())
    with pytest.raises(pcir.BundleError, match=r"chance.*0\.55 \(0\.45 to 0\.65\).*--force"):
        pcir.load(copy)
    with pytest.raises(pcir.BundleError, match="chance"):
        pcir.score(copy, synthetic_manifest, tmp_path / "scores.csv")
    assert pcir.load(copy, force=True).describe()["check"]["at_chance"]


@pytest.mark.parametrize(
    ("auroc", "counts", "at_chance"),
    [(0.6, (400, 400), False), (0.6, (20, 12), True), (0.4, (400, 400), True)],
)
def test_an_older_check_gets_its_interval_from_its_counts(copy, auroc, counts, at_chance):
    message = "It loses to colour, on {} normal and {} anomalous patches.".format(*counts)
    check = {"verdict": "fails_baseline", "message": message, "auroc": auroc}
    edit_index(copy, format_version=2, check=check)
    assert open_bundle(copy).metadata.check.at_chance is at_chance


def test_the_index_cannot_name_a_file_outside_the_folder(copy):
    edit_index(copy, files={"../other": "0"})
    with pytest.raises(pcir.BundleError, match="damaged at 'files"):
        pcir.load(copy)


def test_an_input_size_that_is_not_the_graphs_is_refused(copy):
    edit_index(copy, input_size=64)
    with pytest.raises(pcir.BundleError, match=r"48 px.*64"):
        pcir.load(copy)


def test_no_damage_to_the_index_raises_anything_else(copy):
    original = (copy / INDEX).read_bytes()
    values = st.none() | st.integers() | st.floats() | st.text() | st.lists(st.integers())

    def opens_whole_or_is_refused():
        try:
            bundle = open_bundle(copy)
        except pcir.BundleError:
            return
        assert bundle.model == json.loads(original)["files"][GRAPH]

    @given(st.integers(0, len(original)), st.integers(0, 40), st.binary(max_size=4))
    def damage_bytes(start, length, patch):
        (copy / INDEX).write_bytes(original[:start] + patch + original[start + length :])
        opens_whole_or_is_refused()

    @given(st.sampled_from(sorted(json.loads(original))), values)
    def damage_a_field(name, value):
        (copy / INDEX).write_text(json.dumps(json.loads(original) | {name: value}))
        opens_whole_or_is_refused()

    damage_bytes()
    damage_a_field()


def test_a_failed_write_leaves_the_old_bundle_and_nothing_else(copy, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        rewrite(copy, copy)
    assert open_bundle(copy).model
    assert list(copy.parent.iterdir()) == [copy]


def test_the_users_own_files_are_never_replaced(toy_bundle, copy, tmp_path):
    (copy / "notes.txt").write_text("mine")
    with pytest.raises(pcir.InputError, match=r"notes\.txt.*would be lost"):
        rewrite(toy_bundle, copy)
    with pytest.raises(pcir.InputError, match="is not a bundle"):
        rewrite(toy_bundle, tmp_path)
    assert (copy / "notes.txt").read_text() == "mine"


def test_hidden_files_and_special_ones_are_not_replaced_either(toy_bundle, copy, tmp_path):
    (copy / ".git").mkdir()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / INDEX).write_text('{"resourceType": "Bundle"}')
    for place in (copy, tmp_path / "pipe", tmp_path / "loop", tmp_path / "other"):
        with pytest.raises(pcir.InputError, match=r"\.git.*would be lost|is not a bundle"):
            rewrite(toy_bundle, place)


def test_replacing_keeps_permissions_and_refuses_the_working_folder(copy, monkeypatch):
    copy.chmod(0o700)
    (copy / ".DS_Store").touch()
    rewrite(copy, copy)
    assert copy.stat().st_mode & 0o777 == 0o700
    monkeypatch.chdir(copy)
    with pytest.raises(pcir.InputError, match="working folder"):
        rewrite(copy, ".")


@pytest.mark.parametrize("one_step", [True, False])
def test_a_reader_gets_the_old_bundle_or_the_new(copy, synthetic_manifest, monkeypatch, one_step):
    if not one_step:  # As on NFS, where a folder is replaced by two renames.
        monkeypatch.setattr("pcir.storage._RENAME_EXCHANGE", -1)
    other = write_toy_bundle(copy.with_name("other"), synthetic_manifest, seed=1)
    sources = [shutil.copytree(copy, copy.with_name("first")), other]
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(lambda: [rewrite(source, copy) for source in sources * 15])
        seen = set()
        while not writing.done():
            seen.add(pcir.load(copy, threads=1).bundle.revision)
    assert set() < seen <= {bundle.revision for bundle in writing.result()}


def test_a_bundle_replaced_since_it_was_opened_is_not_called_damaged(copy, synthetic_manifest):
    opened = open_bundle(copy)
    write_toy_bundle(copy, synthetic_manifest, seed=1)
    with pytest.raises(pcir.BundleError, match="was replaced while"):
        opened.read(GRAPH)


def test_a_bundle_comes_back_from_a_kill_between_two_renames(copy):
    revision = open_bundle(copy).revision
    copy.rename(copy.with_name(".bundle.previous"))
    assert open_bundle(copy).revision == revision
