import io
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pcir.data import Declared, open_data, select_for_fitting
from pcir.errors import InputError
from pcir.imaging.decode import read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 96, 96, 3), dtype=np.uint8)

WILDS_METADATA = """\
,patient,node,x_coord,y_coord,tumor,slide,center,split
0,004,4,3328,21792,1,0,0,0
1,062,2,64,32,0,32,3,1
2,020,4,96,128,0,11,1,0
3,051,2,0,0,1,28,2,1
"""
WILDS_PATHS = [
    "patches/patient_004_node_4/patch_patient_004_node_4_x_3328_y_21792.png",
    "patches/patient_062_node_2/patch_patient_062_node_2_x_64_y_32.png",
    "patches/patient_020_node_4/patch_patient_020_node_4_x_96_y_128.png",
    "patches/patient_051_node_2/patch_patient_051_node_2_x_0_y_0.png",
]
WILDS_FACTS = [
    ("centre-0", True, "patient_004_node_4", "004", "train"),
    ("centre-3", False, "patient_062_node_2", "062", "id_val"),
    ("centre-1", False, "patient_020_node_4", "020", "val"),
    ("centre-2", True, "patient_051_node_2", "051", "test"),
]
PCAM = "camelyonpatch_level_2_split_"
PCAM_SLIDES = [
    f"camelyon16_train_{n}" for n in ["normal_100", "normal_101", "tumor_070", "tumor_071"]
]


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def facts(rows):
    return [(row.site, row.label, row.slide, row.patient, row.split) for row in rows]


def assert_pixels(rows):
    """As a data loader would read them: pickled, and from several threads."""
    images = pickle.loads(pickle.dumps([row.image for row in rows]))
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(read_image, images)), PIXELS[: len(images)])


@pytest.fixture
def wilds(tmp_path):
    (tmp_path / "metadata.csv").write_text(WILDS_METADATA)
    for path, pixels in zip(WILDS_PATHS, PIXELS, strict=True):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_bytes(png(pixels))
    return tmp_path


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "data").mkdir()
    header, *records = (line.split(",") for line in WILDS_METADATA.splitlines())
    header[0], header[5] = "image_id", "label"
    rows = [
        {"image": {"bytes": png(pixels), "path": None}}
        | dict(zip(header[:-1], map(int, record), strict=False))
        for record, pixels in zip(records, PIXELS, strict=True)
    ]
    for row in rows:
        row["center"] = 0  # A class code, which starts from 0 in each split.
    for split, part in {"train": rows[:1], "validation": rows[1:3], "test": rows[3:]}.items():
        path = tmp_path / f"data/{split}-00000-of-00001.parquet"
        pq.write_table(pa.Table.from_pylist(part), path, row_group_size=1)
    return tmp_path


@pytest.fixture
def pcam(tmp_path):
    for split, slides in {"train": PCAM_SLIDES, "test": ["camelyon16_test_032"] * 4}.items():
        labels = np.array([0, 0, 1, 0], np.uint8).reshape(4, 1, 1, 1)
        for name, array in {"x": PIXELS, "y": labels}.items():
            with h5py.File(tmp_path / f"{PCAM}{split}_{name}.h5", "w") as file:
                file[name] = array
        lines = [f"{i},0,0,{i == 2},{i == 2},{slide}\n" for i, slide in enumerate(slides)]
        header = ",coord_y,coord_x,tumor_patch,center_tumor_patch,wsi\n"
        (tmp_path / f"{PCAM}{split}_meta.csv").write_text(header + "".join(lines))
    return tmp_path


def test_camelyon17_folder(wilds):
    for dataset in (open_data(wilds), open_data(wilds / "metadata.csv")):
        assert [row.path for row in dataset] == WILDS_PATHS
        assert facts(dataset) == WILDS_FACTS
        assert_pixels(dataset)


def test_camelyon17_counts_are_given_by_split_and_site_and_checked(wilds):
    assert open_data(wilds).description == (
        f"{wilds}: Camelyon17-WILDS, 4 rows; train: centre-0 1 (the official set has 302,436); "
        "id_val: centre-3 1 (the official set has 33,560); val: centre-1 1 (the official set has "
        "34,904); test: centre-2 1 (the official set has 85,054)"
    )


@pytest.mark.parametrize("record", ["4,004,4,33", "4,004,4,0,0,1,0,5,0", "4,x,4,0,0,1,0,0,0"])
def test_a_damaged_record_is_named(wilds, record):
    (wilds / "metadata.csv").write_text(WILDS_METADATA + record)
    with pytest.raises(InputError, match=f'metadata.csv line 6: "{record}"'):
        open_data(wilds)


def test_camelyon17_shards_give_the_folders_rows(shards):
    for folder in (shards, shards / "data"):
        rows = sorted(open_data(folder), key=lambda row: WILDS_PATHS.index(row.path))
        assert facts(rows) == WILDS_FACTS
        assert_pixels(rows)
    assert facts(open_data(shards / "data/validation-00000-of-00001.parquet")) == WILDS_FACTS[1:3]


def test_a_renamed_or_cut_shard_is_refused(shards):
    shard = shards / "data/train-00000-of-00001.parquet"
    (shards / "some.parquet").write_bytes(shard.read_bytes())
    with pytest.raises(InputError, match="does not say which split"):
        open_data(shards / "some.parquet")
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(InputError, match=f"{shard.name} is a truncated"):
        open_data(shards)


def test_real_camelyon17_metadata_that_lost_its_zeros(real_data):
    rows = list(open_data(real_data / "layouts/camelyon17_metadata.csv"))
    assert rows[2].path == "patches/patient_004_node_4/patch_patient_004_node_4_x_16992_y_20064.png"
    assert Counter((row.split, row.site) for row in rows) == {
        ("train", "centre-0"): 1134,
        ("train", "centre-3"): 2619,
        ("train", "centre-4"): 2887,
        ("id_val", "centre-0"): 144,
        ("id_val", "centre-3"): 266,
        ("id_val", "centre-4"): 335,
        ("val", "centre-1"): 803,
        ("test", "centre-2"): 1812,
    }
    assert (len({row.slide for row in rows}), len({row.patient for row in rows})) == (50, 43)


def test_patch_camelyon(pcam):
    rows = list(open_data(pcam))
    assert facts(rows[:5]) == [
        ("radboud", False, PCAM_SLIDES[0], None, "train"),
        ("utrecht", False, PCAM_SLIDES[1], None, "train"),
        ("radboud", True, PCAM_SLIDES[2], None, "train"),
        ("utrecht", False, PCAM_SLIDES[3], None, "train"),
        ("default", False, "camelyon16_test_032", None, "test"),
    ]
    assert_pixels(rows[:4])
    assert "has 262,144); valid: none (the official set has 32,768)" in open_data(pcam).description
    assert list(open_data(pcam / f"{PCAM}test_x.h5")) == rows[4:]


def test_patch_camelyon_without_its_labels_or_slides(pcam):
    (pcam / f"{PCAM}test_y.h5").unlink()
    (pcam / f"{PCAM}test_meta.csv").unlink()
    dataset = open_data(pcam / f"{PCAM}test_x.h5")
    assert facts(dataset) == [("default", None, None, None, "test")] * 4
    with pytest.raises(InputError, match=r"Add each split's _y\.h5"):
        select_for_fitting(dataset, Declared(split="all"))


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("x.h5", lambda file: file.rename(f"{file}.gz"), "still compressed. Run: gunzip"),
        ("x.h5", lambda file: file.unlink(), "is missing"),
        ("x.h5", lambda file: file.write_bytes(file.read_bytes()[:9000]), "is truncated"),
        ("meta.csv", lambda file: file.write_text("wsi\na\n"), "has 1 rows for 4 patches"),
    ],
)
def test_a_damaged_patch_camelyon_is_refused(pcam, part, damage, message):
    damage(pcam / f"{PCAM}train_{part}")
    with pytest.raises(InputError, match=f"train_{part}.*{message}"):
        open_data(pcam)


def test_waterbirds(tmp_path):
    (tmp_path / "metadata.csv").write_text(
        "img_id,img_filename,y,split,place,place_filename\n"
        "1,001.Gull/a.png,1,0,0,/o/x.jpg\n2,001.Gull/b.png,0,1,1,/o/x.jpg\n"
        "3,001.Gull/c.png,1,2,1,/o/x.jpg\n"
    )
    (tmp_path / "001.Gull").mkdir()
    for name, pixels in zip("abc", PIXELS, strict=False):
        (tmp_path / f"001.Gull/{name}.png").write_bytes(png(pixels))
    assert facts(open_data(tmp_path)) == [
        ("land", True, None, None, "train"),
        ("water", False, None, None, "val"),
        ("water", True, None, None, "test"),
    ]
    assert_pixels(open_data(tmp_path))


def test_real_waterbirds_metadata(real_data):
    description = open_data(real_data / "layouts/waterbirds_metadata.csv").description
    assert "train: land 3,579, water 1,216; val: land 599, water 600" in description
    assert "official" not in description
