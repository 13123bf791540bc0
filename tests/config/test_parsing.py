"""YAML as users type it, in a file and on the command line."""

from operator import attrgetter
from pathlib import Path
from typing import Any

import pytest
from snakemake.cli import parse_config

from otter.config.command_line import validate_config_option
from otter.config.load import load_config, read_yaml
from otter.runtime.errors import OtterError


@pytest.fixture(params=["file", "--config"])
def parse_setting(request, tmp_path):
    def parse_section(name, text):
        if request.param == "--config":
            return validate_config_option(["--config", f"{name}={text}"], parse_config([f"{name}={text}"]))
        (tmp_path / "otter.yaml").write_text(f"{name}: {text}")
        return read_yaml(tmp_path / "otter.yaml")

    return parse_section


@pytest.fixture
def load_setting(parse_setting):
    def load_value(path, text):
        section, _, key = path.partition(".")
        return attrgetter(path)(
            load_config("paper", parse_setting(section, f"{{{key}: {text}}}" if key else text))
        )

    return load_value


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        *(("cluster.account", text, text) for text in ("0123", "1_000", "1e3", "0x1F", "1.10", "no", "On")),
        ("cluster.gpu", "4090", "4090"),
        ("cluster.constraint", "off", "off"),
        ("cluster.qos", "null", None),
        ("cluster.qos", "'null'", "null"),
        ("cluster.scratch", "2026_01", Path("2026_01")),
        ("cluster.sbatch", "[--nice, 010, -t, 12:00:00]", ("--nice", "010", "-t", "12:00:00")),
        ("cluster.wall_hours", "12:00:00", 12),
        ("cluster.wall_hours", "00:30:00", 0.5),
        ("cluster.wall_hours", "2-12:15:00", 60.25),
        ("cluster.wall_hours", "1-06", 30),
        *(("cluster.request_memory", text, False) for text in ("no", "off", "FALSE", "No")),
        *(("plus", text, True) for text in ("yes", "on", "true", "True")),
        ("training.seed", "010", 10),
        ("training.seed", "089", 89),
        ("training.warmup_steps", "1_000", 1000),
        ("training.warmup_steps", "1e3", 1000),
        ("training.learning_rate", "3e-4", 0.0003),
        ("members", "012", 12),
    ],
)
def test_a_value_means_what_it_says(load_setting, path, text, expected):
    assert load_setting(path, text) == expected


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("cluster.wall_hours", "12:00"),
        ("cluster.warning_minutes", "10:00"),
        ("machine.checkpoint_minutes", "1:30:00"),
        ("machine.gpus", "yes"),
        ("training.warmup_steps", "1.5"),
    ],
)
def test_an_ambiguous_value_is_rejected_by_name(load_setting, path, text):
    with pytest.raises(OtterError, match=rf"{path}: .*{text}"):
        load_setting(path, text)


def test_rows_follow_the_same_rules(parse_setting):
    text = "{no: {label: 1.10, cluster: {account: 0123}, training: {seed: [010, 011]}}, gelu: null}"
    row = {"label": "1.10", "cluster": {"account": "0123"}, "training": {"seed": [10, 11]}}
    assert parse_setting("ablations", text) == {"ablations": {"no": row, "gelu": None}}


def test_values_without_a_declared_type(tmp_path):
    text = "a: &a {eps: 1e-5, bias: no, layers: 012, time: 6:00, name: !!str 1}\nb: {<<: *a, bias: on}"
    (tmp_path / "a.yaml").write_text(text)
    expected = {"eps": 0.00001, "bias": False, "layers": 12, "time": "6:00", "name": "1"}
    assert read_yaml(tmp_path / "a.yaml", Any) == {"a": expected, "b": expected | {"bias": True}}


def test_a_key_repeated_on_the_command_line_is_rejected():
    with pytest.raises(OtterError, match="repeats the key 'width'"):
        validate_config_option(["-Cmodel={width: 8, width: 16}"], {})


@pytest.mark.parametrize("text", ["cluster:\n\taccount: a", "preset:\xa0small\nplus: true"])
def test_a_syntax_error_shows_invisible_characters(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(OtterError, match=r"line 2: .*(\\t|\\xa0)"):
        read_yaml(tmp_path / "a.yaml")
