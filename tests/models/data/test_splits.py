import pytest

from pcir.data import Dataset, Row, select_split
from pcir.errors import InputError

MIXED = ["train", "val", "test", None, "train"]


def dataset(splits):
    return Dataset("m.csv", lambda: (Row("a.png", b"", split=split) for split in splits))


@pytest.mark.parametrize(
    ("splits", "split", "default", "taken"),
    [
        (MIXED, None, "train", ["train", "train"]),
        (MIXED, None, "rest", ["val", "test", None]),
        (MIXED, "All", "train", MIXED),
        (MIXED, "Test, val", "train", ["val", "test"]),
        (MIXED, "training", "rest", ["train", "train"]),
        ([None, None], None, "train", [None, None]),
        ([None, None], None, "rest", [None, None]),
    ],
)
def test_selection(splits, split, default, taken):
    selected = select_split(dataset(splits), split, default=default)
    assert [row.split for row in selected] == [row.split for row in selected] == taken


def test_the_description_counts_what_was_taken():
    selected = select_split(dataset(MIXED), None, default="train")
    assert selected.description == "m.csv; taking split train (2 of 5)"


@pytest.mark.parametrize(
    ("splits", "split", "default", "message"),
    [
        (["val"], None, "train", r'no rows in split "train". Its splits are: val \(1\)'),
        (["train"], None, "rest", "no rows outside the training split.*--split all"),
        (MIXED, "val,tset", "rest", r'"tset". Its splits are: train \(2\), val \(1\), test \(1\)'),
        ([None], "test", "rest", "It has no splits, so leave out --split"),
    ],
)
def test_an_absent_split_is_an_error(splits, split, default, message):
    with pytest.raises(InputError, match=message):
        select_split(dataset(splits), split, default=default)
