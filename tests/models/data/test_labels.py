"""Label words, their headings, `normal`, and the columns that name a patient."""

import pytest

from pcir.data import Declared, open_data
from pcir.data.labels import Labels
from pcir.errors import InputError


def labels_of(folder, text, labels=True, **options):
    (folder / "m.csv").write_text(text)
    return [row.label for row in open_data(folder / "m.csv", Declared(**options), labels=labels)]


@pytest.mark.parametrize(
    ("normal", "anomalous"),
    [
        ("normal_tissue", "tumor_tissue"),
        ("Solid Tissue Normal", "Primary Tumor"),
        ("NormalPatch", "TumourPatch"),
        ("non-neoplastic", "neoplastic"),
        ("tumour-free", "tumour positive"),
        ("No Cancer", "invasive carcinoma"),
        ("benign lung", "colon adenocarcinoma"),
        ("Good", "Ungood"),
        ("not_anomalous", "not normal"),
        ("FALSE", "TRUE"),
        ("no_tumor", "tumor"),
        ("NoTumour", "non-normal"),
        ("0_normal", "1_tumor"),
        ("adjacent normal", "Invasive ductal carcinoma"),
        ("normal gastric mucosa", "malignant tumour"),
    ],
)
def test_usual_words(normal, anomalous):
    assert (Labels().parse(normal), Labels().parse(anomalous)) == (False, True)


@pytest.mark.parametrize(
    "word",
    [
        "tumor adjacent normal",
        "benign tumor",
        "1_normal",
        "false positive",
        "normal?",
        "-1",
        "0.5",
        "2",
        "10",
        "tissue",
        "slide_1",
        "LYM",
    ],
)
def test_other_words_are_refused(word):
    with pytest.raises(InputError, match=r"neither normal nor anomalous.*--normal"):
        Labels().parse(word)


@pytest.mark.parametrize("heading", ["diagnosis", "Dx", "Ground truth", "class", "category"])
def test_labels_are_found_under_other_headings(tmp_path, heading):
    text = f"path,{heading},note\na,normal,bad\nb,,good\nc,tumour,good\n"
    assert labels_of(tmp_path, text) == [False, None, True]


@pytest.mark.parametrize("heading", ["target", "is_tumor", "class", "anomalous"])
def test_numbers_are_labels_under_a_heading_that_says_so(tmp_path, heading):
    assert labels_of(tmp_path, f"path,{heading}\na,0\nb,1\n") == [False, True]


@pytest.mark.parametrize("heading", ["is_normal", "Benign"])
def test_a_column_that_marks_the_normal_rows(tmp_path, heading):
    assert labels_of(tmp_path, f"path,{heading}\na,TRUE\nb,0\nc,\n") == [False, True, None]


@pytest.mark.parametrize(
    "text",
    [
        "path,x,y\na,0,0\nb,1,1\n",
        "path,prediction\na,normal\nb,tumor\n",
        "path,er_status\na,negative\nb,positive\n",
        "path,type\na,biopsy\nb,resection\n",
        "path,exposure\na,normal\nb,dark\n",
        "path,cohort\na,breast cancer\nb,lung cancer\n",
        "path,tissue\na,colon mucosa\nb,colon mucosa\n",
        "path,tissue,annotation\na,True,yes\nb,True,no\n",
        "path,p_value,is_anomaly\na,0.5,false\nb,0.01,true\n",
    ],
)
def test_other_columns_are_no_labels(tmp_path, text):
    assert labels_of(tmp_path, text) == [None, None]


@pytest.mark.parametrize("heading", ["label", "class"])
@pytest.mark.parametrize("normal", ["norm, LYM", ["NORM", "lym"]])
def test_normal_names_the_normal_classes(tmp_path, heading, normal):
    text = f"path,{heading}\na,NORM\nb,TUM\nc,LYM\nd,\ne,benign\n"
    assert labels_of(tmp_path, text, normal=normal) == [False, True, False, None, True]


def test_normal_takes_numbers(tmp_path):
    assert labels_of(tmp_path, "path,label\na,0\nb,6.0\nc,16\n", normal="6") == [True, False, True]


@pytest.mark.parametrize(
    ("text", "normal", "message"),
    [
        ("path,class\na,NORM\nb,TUM\n", None, 'line 2: label "NORM".*--normal'),
        ("path,label\na,NORM\nb,LYM\n", "NORM,LMY", '"LMY".*Its classes are "LYM", "NORM"'),
        ("path,ground_truth\na,masks/a.png\n", None, 'label "masks/a.png".*--columns'),
        ("path,class\na,0\nb,1\nc,2\n", None, 'line 4: label "2".*--normal'),
        ("path\na\n", "NORM", "It has no labels"),
        ("path,label\na,0\n", " ,", "--normal is empty"),
    ],
)
def test_unclear_classes_are_refused(tmp_path, text, normal, message):
    with pytest.raises(InputError, match=message):
        labels_of(tmp_path, text, normal=normal)


def test_scoring_refuses_no_label(tmp_path):
    assert labels_of(tmp_path, "path,label,Label\na,maybe,#REF!\n", labels=False) == [None]


@pytest.mark.parametrize("heading", ["case_id", "Case", "subject", "Patient No.", "MRN"])
def test_other_headings_name_the_patient(tmp_path, heading):
    (tmp_path / "m.csv").write_text(f"path,{heading},slide_id\na,c1,s1\n")
    assert [(row.patient, row.slide) for row in open_data(tmp_path / "m.csv")] == [("c1", "s1")]


def test_a_patient_wins_over_a_case(tmp_path):
    (tmp_path / "m.csv").write_text("path,case_id,patient_id\na,c1,p1\n")
    assert [row.patient for row in open_data(tmp_path / "m.csv")] == ["p1"]


@pytest.mark.parametrize(
    "columns",
    [
        "label=Mets, y/n,site=lab",
        " Site = LAB, label=mets y n",
        {"label": "Mets, y/n", "site": "lab"},
    ],
)
def test_columns_are_declared(tmp_path, columns):
    (tmp_path / "m.csv").write_text("path;label;Mets, y/n;lab;centre\na;?!;yes;Leeds;x\n")
    (row,) = open_data(tmp_path / "m.csv", Declared(columns=columns))
    assert (row.label, row.site) == (True, "leeds")


def test_a_declared_column_is_found_below_a_title_and_has_no_other_role(tmp_path):
    (tmp_path / "m.csv").write_text("Scans of May\nDatei,diagnosis,slide,case\na,tumor,s,control\n")
    declared = Declared(columns="path=Datei,slide_label=diagnosis,patient=")
    (row,) = open_data(tmp_path / "m.csv", declared)
    assert (row.path, row.label, row.slide_label, row.patient) == ("a", None, True, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "has_mets"}, "not ROLE=HEADING.*The roles are path, site"),
        ({"columns": "lable=a"}, '"lable=a" is not ROLE=HEADING'),
        ({"columns": "label=a,label=b"}, "repeats a role"),
        ({"columns": "label=mets"}, 'label=mets names none of "path", "has_mets"'),
        ({"encoding": "hungarian"}, "is no text encoding"),
        ({"encoding": "hex"}, "is no text encoding"),
    ],
)
def test_a_wrong_declaration_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        labels_of(tmp_path, "path,has_mets\na,1\n", **options)


@pytest.mark.parametrize("word", ["", "N/A", "?", "Unknown", "un-labelled", "UN_LABELED"])
def test_words_for_unknown(word):
    assert Labels().parse(word) is Labels("NORM").parse(word) is None
