import pytest
from snakemake.cli import parse_config

from otter.config.command_line import validate_config_option
from otter.runtime.errors import OtterError
from tests.commands import run_snakemake


def parse_data_option(*settings):
    return validate_config_option(["all", "--config", *settings, "-n"], parse_config(settings))["data"]


@pytest.mark.parametrize("name", ["2026_01", "007", "1e3", "run #3", "True", "[ab]", "it's: 3", "[ab]*.nc"])
def test_a_path_is_taken_as_typed(name):
    assert parse_data_option(f"data={name}") == parse_data_option(f"data='{name}'") == name


def test_ordinary_names_are_accepted_and_repeated_options_are_rejected():
    for name in ("*.nc", "my data/a.nc", "https://host/a.zarr?key=1", "./2026_01"):
        assert parse_data_option("preset=local", f"data={name}") == name
    with pytest.raises(OtterError, match="data twice"):
        parse_data_option("data=a.nc", "data=b.nc")
    with pytest.raises(OtterError, match="--config is given twice"):
        validate_config_option(["--config", "preset=local", "--config=data=a.nc"], {"data": "a.nc"})


@pytest.mark.slow
def test_the_workflow_takes_a_path_as_typed(tmp_path):
    assert "2026_01" in run_snakemake(tmp_path, "-n", "--config", "data=2026_01", succeeds=False)
