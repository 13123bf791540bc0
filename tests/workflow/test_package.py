"""The wheel, installed away from the checkout and used with its environment not on PATH."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml

from otter.config.load import load_config, merge_layers
from tests.commands import ROOT
from tests.workflow.small import SMALL

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It borrows this environment's libraries, but not the link to the checkout: a directory that a .pth file
    names is not searched for further .pth files."""
    directory = tmp_path_factory.mktemp("installed")
    # Through the source archive, as in a release, so that a file missing from either is noticed.
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", directory], cwd=ROOT, check=True
    )
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index", "--no-cache-dir"]
    archive = next(directory.glob("*.tar.gz"))
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", directory, archive], check=True)
    venv.create(directory / "env", symlinks=True)
    wheel = next(directory.glob("otter_weather-*.whl"))
    subprocess.run([*pip, "--python", directory / "env/bin/python", "install", *offline, wheel], check=True)
    (next(directory.glob("env/lib/*/site-packages")) / "libraries.pth").write_text(
        sysconfig.get_path("purelib")
    )
    return directory / "env"


@pytest.fixture
def installed(environment, tmp_path):
    def run_installed(*arguments, program="otter"):
        result = subprocess.run(
            [environment / "bin" / program, *arguments],
            cwd=tmp_path,
            env={"PATH": "/usr/bin:/bin", "HOME": environment.parent, "OMP_NUM_THREADS": "1"},
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert result.returncode == 0, result.stdout
        return result.stdout

    return run_installed


def test_from_an_empty_directory_to_a_figure_and_a_forecast(installed, environment, tmp_path):
    (tmp_path / "otter.yaml").write_text(
        yaml.safe_dump(merge_layers(SMALL, {"report": {"figures": {"pareto": ["base"]}}}))
    )
    output = installed("run", "figures/pareto.pdf")
    assert (tmp_path / "figures/pareto.pdf").read_bytes().startswith(b"%PDF")
    assert str(environment) in output and str(ROOT / "profiles") not in output
    installed("job", "simulate", '{"frames": 24}', "sample.zarr")
    output = installed(
        "forecast",
        "--model",
        "results/demo/runs/base",
        "--input",
        "sample.zarr",
        "--lead",
        "6h",
        "--out",
        "f.nc",
    )
    assert "SIMULATED" in output and "Wrote f.nc" in output


def test_init_writes_a_config_that_changes_nothing_and_keeps_what_is_there(installed, tmp_path):
    installed("init")
    text = (tmp_path / "otter.yaml").read_text()
    assert yaml.safe_load(text) is None
    examples = yaml.safe_load(re.sub(r"(?m)^# (?= *\w+:)", "", text))
    assert load_config(examples["preset"], examples).model.width == 128
    assert examples["cluster"] == load_config("paper").cluster.model_dump(mode="json")
    assert Path(re.search("may go here: (.*)", text)[1]).is_file()

    (tmp_path / "otter.yaml").write_text("seeds: 2")
    assert installed("init").count("Kept") == 2
    assert (tmp_path / "otter.yaml").read_text() == "seeds: 2"
    installed("init", "--examples")
    assert (tmp_path / "examples/convnet.py").read_text() == (ROOT / "examples/convnet.py").read_text()


def test_a_local_profile_comes_before_the_packaged_one(installed, environment):
    assert f"Using profiles {environment}" in installed("run", "--profile", "slurm", "-n", "--", "data")
    installed("init")
    assert "Using profiles slurm and" in installed("run", "-n", "data", "--profile=slurm")


def test_help_imports_no_heavy_library(installed):
    heavy = {"torch", "numpy", "pydantic", "snakemake"}
    code = f"import sys, otter.cli; print(otter.__file__, {heavy} & set(sys.modules))"
    assert installed("-c", code, program="python").endswith("site-packages/otter/__init__.py set()\n")
    assert all(command in installed("--help") for command in ("run", "init", "forecast", "plot"))
