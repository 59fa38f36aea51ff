import inspect
from typing import get_args

import pytest
import timm

import pcir_training
from pcir.errors import InputError
from pcir_cli.commands.train import train
from pcir_training.detectors import DETECTORS
from pcir_training.options import PRESETS, Options, resolve_options


def test_flags_beat_the_file_which_beats_the_preset_which_beats_the_detector(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("preset: mnist-stfpm\nbatch-size: 8\nseed: 3\nweights: net.safetensors\n")
    options = resolve_options({"config": config, "seed": 4, "batch_size": None})
    assert (options.seed, options.batch_size, options.learning_rate) == (4, 8, 0.1)
    assert (options.epochs, options.min_steps, options.schedule) == (5, 0, "constant")
    assert options.weights == tmp_path / "net.safetensors"


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_names_a_detector_and_a_backbone_that_exist(name):
    options = resolve_options({"preset": name})
    assert options.detector in name
    assert timm.is_model(options.backbone.partition(".")[0])


@pytest.mark.parametrize(("processes", "batch"), [(2, 16), (3, 15), (8, 32)])
def test_a_default_batch_is_adjusted_so_that_the_processes_can_share_it(processes, batch):
    assert resolve_options({"detector": "cfa", "processes": processes}).batch_size == batch


def test_a_preset_holds_its_column_of_table_7():
    options = resolve_options({"preset": "camelyon17-cfa"})
    found = (options.optimizer, options.learning_rate, options.batch_size, options.pcir_weight)
    assert found == ("adamw", 1e-5, 16, 100)


@pytest.mark.parametrize(("given", "weight"), [("auto", "auto"), ("0", 0), ("1e-2", 0.01)])
def test_the_weight_is_a_number_or_auto(given, weight):
    assert resolve_options({"pcir_weight": given}).pcir_weight == weight


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"pcir_weight": "-1"}, "--pcir-weight is '-1'. Use a number from 0 up, or auto"),
        ({"pcir_weight": "nan"}, "--pcir-weight is 'nan'"),
        ({"pcir_weight": "best"}, "--pcir-weight is 'best'"),
        ({"epochs": 0}, "--epochs is 0"),
        ({"false_alarm_rate": 5}, "--false-alarm-rate is 5"),
        ({"device": "gpu"}, "--device is 'gpu'. Use auto, cpu, cuda or cuda:N"),
        ({"precision": "int8"}, "--precision is 'int8'.*bf16"),
        ({"epoch": 3}, 'no option "epoch".*epochs'),
        ({"detector": "padim"}, 'no detector "padim".*region-knn'),
        ({"preset": "mnist-cfa"}, 'no preset "mnist-cfa".*camelyon17-cfa'),
        ({"config": "absent.yaml"}, "absent.yaml cannot be read"),
    ],
)
def test_a_wrong_option_is_named(given, message):
    with pytest.raises(InputError, match=message):
        resolve_options(given)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "not valid YAML"),
        ("- 1", "not hold"),
        ("epochs: [1, 2]", "line 1: epochs takes one value"),
        ("epochs: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("- " * 5000, "nested too deeply"),
        ("# " * 40_000, "over 64 KiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_config_file_is_named(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=f"run.yaml .*{message}"):
        resolve_options({"config": tmp_path / "run.yaml"})


def test_a_config_file_may_have_accents_and_a_list_of_normal_classes(tmp_path):
    text = "name: ÄÖÜ äöü\nnormal: [NORM, LYM]\nbackbone: ./UNI\n"
    (tmp_path / "run.yaml").write_text(text, "utf-8")
    options = resolve_options({"config": tmp_path / "run.yaml"})
    assert (options.name, options.normal) == ("ÄÖÜ äöü", ["NORM", "LYM"])
    assert options.backbone == str(tmp_path / "UNI")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_not_guessed(tmp_path, encoding):
    (file := tmp_path / "run.json").write_text('{"name": "Côlon"}', encoding)
    with pytest.raises(InputError, match="Save it as UTF-8"):
        resolve_options({"config": file})


def test_a_switch_that_is_left_out_does_not_override_the_file(tmp_path):
    (file := tmp_path / "run.yaml").write_text("all-normal: true\nknown-anomalies: 5")
    options = resolve_options({"config": file, "all_normal": False, "known_anomalies": 0})
    assert (options.all_normal, options.known_anomalies) == (True, 0)


@pytest.mark.parametrize("name", sorted(DETECTORS.keys() - {"fast"}))
def test_the_help_names_every_detector(name):
    assert name in get_args(inspect.signature(train).parameters["detector"].annotation)[1].help


def test_the_command_and_the_function_take_every_option():
    expected = {"data", "out", "config", *Options.model_fields}
    assert inspect.signature(pcir_training.train).parameters.keys() == expected
    assert inspect.signature(train).parameters.keys() == expected


@pytest.mark.parametrize(
    "text", ["seed: 010\nsplit: 1\nepochs:\n", '{\n\t"seed": 10,\n\t"split": 1, "epochs": null}']
)
def test_a_config_file_means_what_the_flags_would(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text, "utf-8-sig")
    from_flags = resolve_options({"seed": 10, "split": "1"})
    assert resolve_options({"config": tmp_path / "run.yaml"}) == from_flags


@pytest.mark.parametrize(
    ("text", "message"),
    [("seed: 1\nseed: 2", "line 2: seed is given twice"), ("seed: 2024-13-45", "--seed is")],
)
def test_an_ambiguous_config_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        resolve_options({"config": tmp_path / "run.yaml"})
