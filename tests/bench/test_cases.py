import json
from pkgutil import resolve_name

import pytest
from typer.testing import CliRunner

from otter.bench import steps
from otter.bench.cases import CASE_MODULES, Options, build_step_case
from otter.cli import app
from otter.runtime.errors import OtterError


def test_bench_writes_one_record_per_case(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "FORECAST_LEADS", 2)
    path = tmp_path / "bench.json"
    options = ["--preset", "demo", "--ablation", "gelu", "--repeats", "1", "--json", str(path)]
    result = CliRunner().invoke(app, ["bench", "pretrain", "forecast", *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    records = json.loads(path.read_text())
    assert [record["case"] for record in records] == ["pretrain", "forecast"]
    assert {record["ablation"] for record in records} == {"gelu"}
    assert all(record[key] > 0 for record in records for key in ("parameters", "seconds", "plain_seconds"))


def test_width_option_is_applied_and_validated():
    case = build_step_case("pretrain", Options("demo", width=96))
    assert (case.settings.model.width, case.settings.model.heads) == (96, 4)
    with pytest.raises(OtterError, match="width"):
        build_step_case("pretrain", Options("demo", width=70))


def test_unknown_case_is_rejected_before_any_case_runs():
    result = CliRunner().invoke(app, ["bench", "pretrain", "nonsense"])
    assert isinstance(result.exception, OtterError) and result.stdout == ""
    assert str(result.exception).startswith("Unknown case 'nonsense'")


@pytest.mark.parametrize(("name", "module"), CASE_MODULES.items())
def test_every_case_has_a_measure_function(name, module):
    assert callable(resolve_name(f"otter.bench.{module}:measure_{name}"))
