"""One small computation for each stage. `compute_<stage>(empty directory)` returns named arrays."""

import csv
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xarray as xr

from otter.config.dataset import Selection, SplitSettings
from otter.config.report import ScoringProtocol
from otter.config.schema import Machine
from otter.config.tasks import AcousticSimulation
from otter.core.batch import Batch
from otter.core.jobs import DataSource, ScoreJob, TrainJob, WellProtocol
from otter.core.run_directory import CURVES_FILE
from otter.data.climatology import find_climatology_frames, write_climatology
from otter.data.prepare.frames import fill_slice, index_source, join_slices
from otter.data.prepare.summary import summarise_frames
from otter.data.store import open_task_array
from otter.data.synthetic import atmosphere, barotropic, speedy
from otter.data.synthetic.acoustics import write_acoustics
from otter.data.weather import WeatherDataset
from otter.data.well.file import WellFile
from otter.data.well.trajectories import TrajectoryDataset
from otter.evaluation.score_directory import write_score_directory
from otter.evaluation.vrmse import WellForecasts
from otter.evaluation.weatherbench import WeatherForecasts
from otter.inference.ensemble import Ensemble
from otter.reporting.rivals import Rivals, collect_rivals
from otter.runtime.stopping import StopSignal
from otter.training.distributed import DistributedContext
from otter.training.loop import train
from otter.training.selection import copy_best_run
from otter.weights.checkpoint import Checkpoint
from otter.weights.convert import Converter
from otter.weights.example import build_upstream_config, build_upstream_shapes
from otter.weights.layout import STATICS, HydraConfig, infer_architecture
from otter.weights.statistics import read_statistics
from tests.regression import inputs
from tests.regression.inputs import SHAPE, TASK, create_checkpoint, create_settings, draw_noise, write_run

CPU = torch.device("cpu")
CRPS = {"loss": "crps", "members": 2, "drop_path": 0}
PLUS = {"scaled_output": True, "history_differences": True, "clock": "solar"}
NETWORKS = {
    "default": {},
    "ablated": {"ffn": "gelu", "rope": False, "masked_seams": "all", "patch": 1, "window": 3},
    "plus": PLUS | {"masked_seams": "poles", "window": None},
    "dropout": CRPS,
    "noise": CRPS | {"dropout": 0, "noise_channels": 2},
}
# Each run's parent and settings. Three epochs are about a dozen steps.
RUNS = {
    "muon": (None, {}),
    "adamw": ("muon", {"optimiser": "adamw", "rollout": [3, 5], "length": "6 steps", "warmup_steps": 1}),
    "crps": ("muon", CRPS | {"calibration_leads": 2, "patch": 1, "rollout": [1, 2], "length": "4 steps"}),
    "plus": (None, PLUS | {"decay": "late", "muon_embedding": True, "rollout": [1, 2], "rollout_from": 0.75}),
}
RIVAL_SCORES = """\
metric,model,truth,variable,lead_hours,value
rmse,hres,hres_t0,Z500,24,40
rmse,hres,era5,Z500,24,50
rmse,graphcast,era5,geopotential_500,24,30
crps,ens,hres_t0,Z500,24,20
spread_skill_as_published,ens,era5,Z500,24,1.25
"""


def compute_simulation(directory):
    """The spin-up is recorded but not run: it amplifies rounding errors. SPEEDY's own version is pinned."""
    model, grid = barotropic.Atmosphere(0), atmosphere.GRID
    basis = barotropic.Basis.from_grid(np.deg2rad(grid.latitude), np.deg2rad(grid.longitude))
    statics, states = (
        atmosphere.compute_static_fields(basis, model.terrain),
        np.stack(list(model.iterate_frames(2, 2))),
    )
    times = atmosphere.START_TIME + np.arange(2) * np.timedelta64(6, "h")
    values = statics | atmosphere.compute_weather_fields(basis, states, times, statics)
    values["spin-up"] = [barotropic.SPIN_UP_FRAMES, speedy.SPIN_UP_CHUNKS * speedy.CHUNK]
    random = np.random.RandomState(0)
    fields = {name: 250 + 10 * random.randn(1, 3, 4, 2) for name in speedy.NAMES}
    fields = speedy.interpolate_to_levels(
        fields, np.array([0.1, 0.5, 0.9]), random.uniform(600, 1040, (1, 4, 2))
    )
    values |= {f"speedy {name}": field for name, field in fields.items()}
    simulation = AcousticSimulation(cells=16, trajectories=(1, 1, 1), frames=6)
    for medium in ("discontinuous", "inclusions", "maze"):
        write_acoustics(f"acoustic_scattering_{medium}", simulation, directory / medium)
        file = WellFile(next(directory.glob(f"{medium}/data/train/*")))
        values |= {f"{medium} frames": file.read(0, 0, 6), f"{medium} medium": file.read_static(0)}
        file.close()
    return values


def prepare_weather(directory):
    inputs.write_raw_weather(directory / "raw")
    source, index_path = DataSource(location=str(directory / "raw"), attempts=1), directory / "index.npz"
    index_source(source, Selection(grid="8x5"), index_path)
    fill_slice(source, index_path, 1, 1, directory / "slice.json", 1)
    join_slices(index_path, directory / "moments.npz")
    summarise_frames(directory / "moments.npz", SplitSettings(), directory / "split/dataset.json", False, 1)
    return WeatherDataset(directory / "split/dataset.json")


def compute_regridding(directory):
    dataset = prepare_weather(directory)
    state = np.stack([dataset.read(frame, 1)[0] for frame in (0, 1, 50)], 1)
    # Without the offset of 90000 Pa, a small change of pressure would be within the tolerance.
    return {"wind": state[:2], "pressure": state[2] - 9e4, "static": dataset.static}


def compute_statistics(directory):
    dataset = prepare_weather(directory)
    values = {f"{name} wind": array[:2] for name, array in vars(dataset.statistics).items() if len(array) > 2}
    values |= {name: array[-1:] for name, array in vars(dataset.statistics).items()}
    values["starts"] = np.concatenate(
        [dataset.find_starts(split, 2, 2) for split in ("train", "validation", "test")]
    )
    values["hourly climatology"] = dataset.read_climatology(dataset.times[:4])[:, :2]
    # Only a record of over a year gets a seasonal climatology, with its window of days.
    times = np.datetime64("2003-01-01", "s") + np.arange(0, 500, 5) * np.timedelta64(1, "D")
    state = inputs.write_frames(directory / "seasonal.zarr", times)
    dates = np.array(["2010-01-03", "2010-04-02", "2012-12-31"], "M8[s]")
    for name, is_deviation in (("climatology", False), ("climatology_std", True)):
        path = directory / f"{name}.zarr"
        calendar = write_climatology(path, state, TASK, times, np.arange(len(times)), 1, is_deviation)
        values[f"seasonal {name}"] = open_task_array(path, name, TASK).read(
            find_climatology_frames(calendar, dates)
        )
    return values


def compute_trajectories(directory):
    dataset = TrajectoryDataset(inputs.write_trajectories(directory))
    values = {"frames": dataset.read(9, 3), "static": dataset.read_sample_static(9)}
    return values | vars(dataset.statistics) | {"starts": dataset.find_starts("train", 2, 2)}


def predict_change(checkpoint, run_directory, eager=False):
    """Return what two forecast steps add to a fixed state, after saving and loading `checkpoint`."""
    task, ensemble = checkpoint.task, Ensemble.load([write_run(checkpoint, run_directory)], CPU, eager)
    history = draw_noise("history", 1, 2, len(task.channels), *SHAPE)
    static = draw_noise("static", 1, len(task.statics), *SHAPE)
    batch = Batch(history, static, torch.tensor([350_005.0]).double(), history[:, :0])
    *_, state = ensemble.rollout(batch, 2, checkpoint.settings.training.members)
    return state - history[:, -1:]


def compute_network(directory):
    checkpoints = {name: create_checkpoint(create_settings(**options)) for name, options in NETWORKS.items()}
    return {
        name: predict_change(checkpoint, directory / name, True) for name, checkpoint in checkpoints.items()
    }


def compute_training(directory):
    dataset, values = WeatherDataset(inputs.write_dataset(directory)), {}
    resources = {"gpus": 1, "threads": 1, "memory_gb": 1, "needs_gpu": False, "checkpoint_minutes": 60}
    machine = Machine(**resources, micro_batch=2, fused_kernels=True)
    for name, (parent_name, options) in RUNS.items():
        settings, run_directory = create_settings(**options), directory / name
        parent = parent_name and directory / parent_name
        job = TrainJob(
            name=name, settings=settings, machine=machine, run_directory=run_directory, parent=parent
        )
        with torch.random.fork_rng([]):
            checkpoint = train(job, dataset, CPU, DistributedContext(), StopSignal(), False)
        curves = np.genfromtxt(run_directory / CURVES_FILE, delimiter=",", names=True)
        for column in ("learning_rate", "rollout_steps", "loss", "gradient_norm", "validation_loss"):
            values[f"{name} {column}"] = curves[column]
        values[f"{name} forecast"] = predict_change(checkpoint, run_directory)
    return values


def compute_selection(directory):
    """The lowest validation loss is neither first nor last, and two trials tie for it."""
    checkpoint = create_checkpoint(create_settings())
    costs = [{"validation_loss": loss, "trial": index} for index, loss in enumerate([2, 1, 1, 4, 3])]
    trials = [write_run(replace(checkpoint, cost=cost), directory / str(cost["trial"])) for cost in costs]
    copy_best_run(trials, directory / "best")
    return {"trial": [Checkpoint.load(directory / "best").cost["trial"]]}


def score_system(forecasts, part_count, directory):
    """Score `forecasts` and return the columns of the CSV files, with metrics.csv split by metric."""
    parts = [directory / f"part{index}" for index in range(part_count)]
    for index, part in enumerate(parts):
        forecasts.write_part(index, part_count, 2, part)
    write_score_directory(parts, {}, directory / "scores")
    values = defaultdict(list)
    for path in sorted(directory.glob("scores/*.csv")):
        for row in csv.DictReader(path.read_text().splitlines()):
            for column in sorted(row.keys() & {"value", "frequency", "forecast", "truth", "mean", "median"}):
                values[f"{forecasts.job.system} {row.get('metric') or f'{path.stem} {column}'}"].append(
                    row[column]
                )
    return values


def compute_weather_scores(directory):
    dataset_path, deviation_path = inputs.write_dataset(directory), directory / "deviation.json"
    WeatherDataset(dataset_path).write_deviation(deviation_path, 1)
    regions = {"global": (-90, 90), "north": (0, 90), "box": {"latitude": [-50, 10], "longitude": [-50, 100]}}
    protocol = ScoringProtocol(
        lead_hours=24,
        start_hours=(0, 12),
        most_starts=3,
        regions=regions,
        headline={},
        detail_hours=(12,),
        seed=1,
    )
    run_directory = write_run(create_checkpoint(create_settings(**CRPS)), directory / "run")
    ensemble = {"runs": (run_directory,), "members": 3, "quantiles": (0.2, 0.9), "deviation": deviation_path}
    baseline, values = {"runs": (), "members": 1}, {}
    for system, options in (("persistence", baseline), ("climatology", baseline), ("ensemble", ensemble)):
        job = ScoreJob(system=system, dataset_path=dataset_path, history=2, protocol=protocol, **options)
        values |= score_system(WeatherForecasts(job, CPU), 2, directory / system)
    return values


def compute_vrmse(directory):
    dataset = TrajectoryDataset(dataset_path := inputs.write_trajectories(directory))
    checkpoint = create_checkpoint(create_settings(**CRPS), dataset.task, dataset.statistics)
    runs, protocol = (
        (write_run(checkpoint, directory / "run"),),
        WellProtocol(dataset="", trajectories=None, seed=1),
    )
    job = ScoreJob(
        system="ensemble", runs=runs, members=2, dataset_path=dataset_path, history=2, protocol=protocol
    )
    return score_system(WellForecasts(job, CPU), 1, directory)


def compute_rivals(directory):
    (directory / "input.csv").write_text(RIVAL_SCORES)
    collect_rivals(
        str(directory / "input.csv"), "240x121", 2020, {"Z500": "geopotential_500"}, directory / "out.csv"
    )
    return {
        f"{metric} {model}": scores["Z500", 24]
        for metric, models in Rivals.read_csv(directory / "out.csv").scores.items()
        for model, scores in models.items()
    }


def compute_importing(directory):
    model = create_settings(window=2, patch=1).model
    shapes = build_upstream_shapes(model, 2)
    architecture = infer_architecture(HydraConfig(build_upstream_config(model, "8x5", True), Path()), shapes)
    fields = {"geopotential": ("level", [0.002, 0.001]), **dict.fromkeys(STATICS, 2.0)}
    xr.Dataset(fields, {"level": [500, 1000]}).to_netcdf(directory / "moments.nc")
    task, statistics = read_statistics([directory / "moments.nc"] * 2, architecture)
    tensors = {name: 0.3 * draw_noise(name, *shape) for name, shape in shapes.items()}
    weights, static = (
        Converter(tensors, architecture, task).convert_weights(),
        np.ones((len(STATICS), *SHAPE), np.float32),
    )
    checkpoint = Checkpoint(architecture.settings, task, statistics, static, weights, {})
    return {"forecast": predict_change(checkpoint, directory / "run")}
