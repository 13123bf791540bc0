"""The paper preset's rehearsal against loopback sources, and what fails it early."""

import os
import re
import shutil

import numpy as np
import pytest
import xarray as xr

from otter.config.load import load_config, merge_layers
from otter.config.tasks import RELEASES, SPLIT_DIRECTORIES
from otter.config.variables import VARIABLES
from otter.data.io.grid import Grid
from otter.pipeline.gpus import list_visible_gpus
from tests.commands import count_jobs, run_otter, run_snakemake
from tests.data.server import serve_directory
from tests.reporting.synthetic import write_rivals

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(list_visible_gpus()), reason="it counts on having no GPU"),
]
PAPER = load_config("paper")
# OTTER_WHOLE=1 rehearses every run of the paper, on 82 channels at 240x121.
WHOLE = bool(os.environ.get("OTTER_WHOLE"))
DATA = {} if WHOLE else {"grid": "16x9", "variables": ["z", "msl"], "levels": [500], "statics": ["lsm"]}
FEW_ROWS = {
    "xl": False,
    "runs": dict.fromkeys(PAPER.runs.keys() - {"base", "otter", "acoustics"}),
    "ablations": dict.fromkeys(PAPER.ablations.keys() - {"patch_1"}),
    "ensembles": {"otter_ensemble": None},
    "model": {"window": 2},
    "report": {
        "figures": dict.fromkeys(PAPER.report.figures),
        "tables": {"reproduction": None},
        "paper_items": False,
    },
}
SMALL_MODEL = {
    "preset": "paper",
    "dataset": DATA | {"period": ["2019-10", "2020-02"], "read_attempts": 1},
    "model": {"width": 16, "heads": 1, "depths": [1], "harmonics_degree": 2},
    "training": {"batch": 1},
    "stages": {"acoustics": {"training": {"batch": 1}}},
    "ablations": {
        "wide": {"model": {"width": 32, "depths": [1]}},
        "deep": {"model": {"width": 8, "depths": [2]}},
    },
    "ensembles": {name: {"members": 1} for name in PAPER.ensembles},
    "members": 2,
    "scoring": {"batch": 2},
    "report": {"bootstrap_samples": 100},
    "machine": {"needs_gpu": False, "threads": 1},
}
SMALL_MODEL["dataset"]["split"] = {"train": 2019, "test": "2020-01", "validation": "2020-02"}


def write_era5(path):
    """Waves in noise, one chunk a day."""
    settings, random = load_config("paper", {"dataset": DATA}).dataset, np.random.default_rng(0)
    grid, times = (
        Grid.from_name(settings.grid),
        np.arange("2019-10", "2020-03", np.timedelta64(6, "h"), "M8[ns]"),
    )
    phase = np.deg2rad(grid.longitude)[:, None] + 0.2 * np.arange(len(times))[:, None, None]
    wave = (0.5 + 0.05 * np.sin(phase) + 0.01 * random.random((len(times), *grid.shape[::-1]))).astype("f4")
    axes = {
        "time": times,
        "level": [*settings.levels],
        "longitude": [*grid.longitude],
        "latitude": [*grid.latitude],
    }
    xr.Dataset(coords=axes).to_zarr(path, zarr_format=2)
    for variable in (VARIABLES[name] for name in (*settings.variables, *settings.statics)):
        levels = settings.levels if variable.kind == "upper" else [None]
        field = np.stack([low + (high - low) * wave for low, high in map(variable.get_bounds, levels)], 1)
        index = {"upper": (), "surface": (slice(None), 0), "static": (0, 0)}[variable.kind]
        dims = {"upper": [*axes], "surface": ["time", *[*axes][2:]], "static": [*axes][2:]}[variable.kind]
        chunks = (4, *field[index].shape[1:]) if "time" in dims else field[index].shape
        encoding = {variable.name: {"chunks": chunks, "compressors": None}}
        xr.Dataset({variable.name: (dims, field[index])}).to_zarr(
            path, mode="a", zarr_format=2, encoding=encoding
        )


@pytest.fixture(scope="module")
def site(tmp_path_factory, acoustics):
    root = tmp_path_factory.mktemp("sources")
    write_era5(root / "era5.zarr")
    write_rivals(root / "rivals.csv")
    for split, chunks in RELEASES[acoustics.name].chunks.items():
        (directory := root / acoustics.name / "data" / SPLIT_DIRECTORIES[split]).mkdir(parents=True)
        for chunk in chunks:
            shutil.copy(
                next(acoustics.glob("data/train/*")), directory / f"{acoustics.name}_chunk_{chunk}.hdf5"
            )
    with serve_directory(root) as server:
        sources = {
            "data": f"{server.url}/era5.zarr",
            "tasks": {"acoustics": {"source": server.url}},
            "report": {"rivals": f"{server.url}/rivals.csv"},
        }
        yield merge_layers(SMALL_MODEL, {} if WHOLE else FEW_ROWS, sources)
    shutil.rmtree(root)


@pytest.mark.timeout(3600)
def test_it_runs_every_kind_of_job_touches_no_real_result_and_informs_the_plan(site, tmp_path):
    output = run_snakemake(tmp_path, "rehearsal", settings=site)
    assert output.count("rule download_acoustics:") == 1
    report = (tmp_path / "results/paper/rehearsal.md").read_text()
    print(report)
    assert re.search(r"\| float32 \| [\d.]+ \|", report), "a step in each precision"
    assert "It passed." in report and "has all 36 files" in report and "saved at step 6" in report
    assert re.search(r"\| otter \|.*\| 12 \| [\d.]+ \| [\d.]+ \|", report), "the longest rollout"
    real = {str(path.relative_to(tmp_path)) for path in (tmp_path / "results/paper").rglob("*.*")}
    assert real == {"results/paper/rehearsal.md", "results/paper/store/rehearsal.json"}
    assert not (tmp_path / "figures").exists()
    assert (tmp_path / "results/paper-rehearsal/tables/acoustics.md").exists()
    plan = run_otter(tmp_path, "plan", "all")
    assert "H100 projection" not in plan and re.search(r"otter_lr5e-06 .* the rehearsal", plan)


def break_source(site, *path):
    for name in path:
        site = site[name]
    value = site.replace("era5", "era6") if "era5" in site else f"{site}/x.csv"
    for name in reversed(path):
        value = {name: value}
    return value


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("data",), "The weather data: .*era6.zarr"),
        (("report", "rivals"), "The rivals' scores: .*x.csv"),
        (("tasks", "acoustics", "source"), "The files of acoustics: .*chunk_"),
        ({"dataset": {"variables": ["z", "sp"]}}, "The weather data: The data lacks surface_pressure"),
        ({"machine": {"needs_gpu": True}}, "this machine has no GPU"),
        ({"model": {"width": 8192, "heads": 32, "depths": [64] * 9}}, "too little disk"),
    ],
    ids=["data", "rivals", "well", "variable", "gpu", "disk"],
)
def test_what_can_be_known_on_the_first_day_fails_before_the_first_job(site, tmp_path, change, message):
    settings = merge_layers(site, break_source(site, *change) if isinstance(change, tuple) else change)
    for target in ("rehearsal", *["all"] * ("rivals" in message)):
        output = run_snakemake(tmp_path, target, settings=settings, succeeds=False)
        assert re.search(message, output) and "no job was started" in output and "Traceback" not in output
    assert "FAILED" in (tmp_path / "results/paper/rehearsal.md").read_text()


def test_a_gpu_that_torch_cannot_use_fails_it_before_any_download(site, tmp_path):
    (driver := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A100'")
    driver.chmod(0o755)
    prefix = ["env", "-u", "CUDA_VISIBLE_DEVICES", f"PATH={tmp_path}:{os.environ['PATH']}"]
    output = run_snakemake(tmp_path, "rehearsal", "-k", settings=site, prefix=prefix, succeeds=False)
    assert count_jobs(output).keys() - {"rivals"} == {"check_gpu"}
    assert re.search(
        "A job's GPU . FAILED.*cannot use it", (tmp_path / "results/paper/rehearsal.md").read_text()
    )


def test_the_papers_rehearsal_is_cheap(tmp_path):
    plan = run_otter(tmp_path, "plan", "rehearsal", "--config", "preset=paper")
    assert float(re.search(r"([\d.]+) A100-hours", plan)[1]) <= 4
    assert 0 < float(re.search(r"Download: up to ([\d.]+) GB", plan)[1]) <= 20


def test_a_stage_without_windows_is_refused_at_planning_and_only_if_it_is_needed(tmp_path):
    settings = {"preset": "paper", "dataset": {"period": 2020, "split": None}}
    output = run_snakemake(tmp_path, "-n", "all", settings=settings, succeeds=False)
    assert re.search(r"Error: 'otter\w*_lr.* needs 16 consecutive frames and has 0", output)
    assert "Traceback" not in output
    assert "train" in count_jobs(run_snakemake(tmp_path, "-n", "ablation_gelu"))
