"""Synthetic score directories with the paper's starts, leads and grid, whose gains are known exactly."""

import os
import shutil

import numpy as np
import pandas as pd

from otter.config.load import load_config
from otter.config.variables import VARIABLES
from otter.core.task import Channel
from otter.evaluation.layout import Layout, select_headline
from otter.evaluation.score_directory import write_score_directory
from otter.reporting.reported import load_reported
from otter.reporting.rivals import LABELS, get_truth_name
from otter.runtime.checksums import CHECKSUMS_FILE, MANIFEST_FILE, write_checksums
from otter.runtime.files import read_record, write_record
from tests.reporting.planning import begin_scores

BOOTSTRAP_SAMPLES = 100
ONE_VARIABLE = {"Z500": 0}  # a `headline` for figures whose other panels would add only drawing time
STEP_COUNTS = {"plus_half": 400, "plus_quarter": 200}  # other runs have 800
STARTS = np.arange("2020", "2021", np.timedelta64(12, "h"), dtype="datetime64[m]")
HOURS = np.arange(6, 241, 6)
STANDARD_DEVIATIONS = [3350, 0.0026, 15.6, 8.2, 6.3, 21.2, 1330, 5.5, 4.8]  # of the headline variables
MODELS = (*load_reported().deterministic, *load_reported().probabilistic)
# Gains over the IFS. Otter-XL is below the paper's value, and GELU's gain has the opposite sign.
GAINS = {"base": 8.0, "crps": 3.0, "crps_adaln": 1.0, "persistence": -300.0, "climatology": -400.0}
GAINS |= {name: 100 - 92 * (1 - row.gain / 100) for name, row in load_reported().ablations.items()}
GAINS |= {model.system or model.published: model.gain for model in MODELS} | {"otter_xl": 14.0, "gelu": 9.84}
GAINS |= {"plus": 12.0, "plus_half": 9.0, "plus_quarter": 8.5, "plus_rft": 11.5, "plus_crps": 6.0}
GAINS |= {"plus_xl": 13.5, "plus_xl_rft": 15.0, "plus_xl_crps": 8.0}
# In H100-days.
DAYS = {
    "base": 1.2,
    "plus": 1.2,
    "plus_half": 0.6,
    "plus_quarter": 0.3,
    "plus_xl": 1.0,
    "plus_rft_lr": 0.06,
    "plus_xl_rft_lr": 0.25,
    "otter_lr": 0.25,
    "otter_xl_lr": 1.0,
    "crps": 1.5,
    "xl_crps": 4.0,
    "otter_xl_crps_lr": 2.0,
}
DAYS |= {name: 1.2 * row.cost for name, row in load_reported().ablations.items()}


def compute_ifs_score(metric, variable):
    """Return the IFS's score at each of HOURS."""
    size = 10.0 ** (load_reported().headline.index(variable) % 4 - 1)
    return size * (1.2 - np.exp(-HOURS / 100)) * (0.5 if metric == "crps" else 1)


def write_rivals(path):
    rows = [
        (
            metric,
            model,
            get_truth_name(metric, model),
            variable,
            hours,
            0.97 if metric == "spread_skill" else y,
        )
        for metric, models in (*LABELS.items(), ("spread_skill", LABELS["crps"]))
        for model in models
        for variable in load_reported().headline
        for hours, y in zip(HOURS, compute_ifs_score(metric, variable) * (1 - GAINS.get(model, 2) / 100))
    ]
    pd.DataFrame(rows, columns=["metric", "model", "truth", "variable", "lead_hours", "value"]).to_csv(
        path, index=False
    )


def build_layout(config, members):
    channels = [
        Channel(variable=name, level=level, units=VARIABLES[name].units)
        for name in config.dataset.variables
        for level in (config.dataset.levels if VARIABLES[name].kind == "upper" else [None])
    ]
    # The headline channels, and two others that the figures must ignore.
    indices = {*select_headline(channels, config.scoring.headline).values(), 0, len(channels) - 1}
    return Layout(
        channels=[channels[index] for index in sorted(indices)],
        latitude=np.linspace(-90, 90, 121),
        longitude=np.arange(240) * 1.5,
        regions=config.scoring.enabled_regions,
        lead_hours=HOURS,
        spectrum_hours=config.scoring.detail_hours,
        members=members,
        anomalies=True,
    )


def write_template(members, out):
    """Write a complete score directory, through the code that merges real parts."""
    config = load_config("paper")
    layout, part = build_layout(config, members), out.with_suffix(".part")
    headline = select_headline(layout.channels, config.scoring.headline)
    write_record(
        part / "part.json", 1, {"layout": layout.model_dump(), "starts": STARTS.astype(str).tolist()}
    )
    part_record = {
        "simulated": False,
        "headline": headline,
        "seconds": 400,
        "provenance": {},
        "starts": STARTS.astype(str).tolist(),
    }
    write_record(part / "about.json", 1, part_record)
    np.save(part / "moments.npy", np.ones((732, 40, len(layout.channels), 4, len(layout.moments)), "f4"))
    ranks = 1 + np.linspace(-1, 1, members + 1) ** 2 / 4
    slopes = np.array([3 + 0.4 / members, 3])[:, None, None, None]
    np.savez(
        part / "sums.npz",
        ranks=np.ones((40, len(layout.channels), 4, 1)) * 732 * ranks / ranks.sum(),
        spectra=np.ones((3, 2, len(layout.channels), 4, 1)) * 1e15 / np.arange(1, 122) ** slopes,
    )
    rows, columns = np.mgrid[:121, :240]
    waves = np.sin(rows / 12) * np.cos(columns / 19 + np.array([0.2, 0])[:, None, None])
    fields, mapped = np.ones((3, 3, 1, 1, 1)) * waves, list(headline.values())[::3]
    np.savez(part / "maps.npz", fields=fields, channels=mapped, land=waves[:1])
    write_score_directory([part], {}, out)
    shutil.rmtree(part)


class Values:
    """The scores and costs to write. Each system's errors are a multiple of `compute_ifs_score`."""

    device = "NVIDIA H100 80GB HBM3"

    def compute_scores(self, name, members):
        """Return the RMSE, CRPS and spread/skill, each as (lead, variable) or a number."""
        ratio = 1 - GAINS.get(name.partition("_lr")[0], 7.5 if members > 1 else 5) / 100
        variables = load_reported().headline
        rmse, crps = (np.stack([compute_ifs_score(m, v) for v in variables], 1) for m in ("rmse", "crps"))
        return ratio * rmse, ratio * crps, 0.95

    def compute_vrmse(self, name):
        """Return the VRMSE after one step, and at each step of a rollout."""
        one_step = 0.3 if "persistence" in name else 0.003
        return one_step, one_step * np.arange(1, 86)

    def get_device_days(self, run):
        stem, _, rate = run.name.partition("_lr")
        return DAYS.get(stem + "_lr" * bool(rate), 0.9)

    def get_final_loss(self, run):
        return 0.5


def write_curves(steps, final_loss, path):
    step = np.arange(1, steps + 1)
    loss = 0.3 + 3 / step**0.4 + 0.02 * np.sin(step) * (1 - step / steps)
    curves = pd.DataFrame({"step": step, "rollout_steps": 1, "loss": (loss * final_loss / loss[-1]).round(4)})
    validated = np.arange(1, 21) * steps // 20 - 1
    curves.assign(validation_loss=curves["loss"][validated] + 0.02).to_csv(path, index=False)


def write_run(run, directory, root, values):
    chosen = next((trial for trial in run.alternatives if trial.config == run.config), run)
    best_trial, step_count = run.trials[1] if run.trials else chosen, STEP_COUNTS.get(run.name, 800)
    days, model = values.get_device_days(best_trial), best_trial.config.model
    cost = {
        "run": best_trial.name,
        "device": values.device,
        "device_type": "cuda",
        "devices": 4,
        "threads": 8,
        "precision": "bf16",
        "seconds": days * 86400 / 4,
        "flops": round(days * 20 * 10**18),
        "peak_memory_bytes": 36 * 2**30,
        "parameters": round(1_410_000_000 * (model.width / 1536) ** 2 * model.layer_count / 48),
        "steps": step_count,
        "validation_loss": 0.5 if best_trial.name.endswith("_lr2e-06") else 0.51,
    }
    write_record(directory / "cost.json", 1, cost)
    write_record(directory / "settings.json", 1, best_trial.config.model_dump(mode="json"))
    final_loss = values.get_final_loss(best_trial)
    if not (curves := root / f"curves{step_count}_{final_loss}.csv").exists():
        write_curves(step_count, final_loss, curves)
    (directory / "curves.csv").hardlink_to(curves)


def write_scores(plan, root, values=None):
    """Write the missing score directory of each system of `plan`. `root` is the working directory."""
    values = values or Values()
    # A row shares its directory with its chosen trial, and has the name under which `values` knows it.
    rows_first = sorted(plan.experiment.systems.items(), key=lambda item: item[0] not in plan.config.runs)
    for name, system in rows_first:
        if system.stored or not (directory := begin_scores(plan, name)):
            continue
        lineage, members = [run.name for run in system.lineage], max(1, system.members * len(system.runs))
        if system.task == "weather":
            lead_count = (system.lead_hours or HOURS[-1]) // 6
            write_weather_scores(
                directory, values.compute_scores(name, members), members, lead_count, lineage, root
            )
        else:
            write_acoustic_scores(directory, lineage, *values.compute_vrmse(name))
        for run in system.lineage:
            write_run(run, directory / "runs" / run.name, root, values)


def write_system_record(directory, record):
    write_record(directory / "system.json", 1, record)
    write_checksums(directory, [directory / "system.json"])  # checking the large files would slow each test


def write_weather_scores(directory, scores, members, lead_count, lineage, root):
    template_members = min(members, 9)  # larger ensembles are in no figure of ranks or spectra
    if not (template := root / f"template{template_members}").exists():
        write_template(template_members, template)
    for file in ("metrics.csv", "ranks.csv", "spectra.csv", "maps.npz"):
        (directory / file).hardlink_to(template / file)
    rmse, crps, spread_skill = scores
    series = {"squared_error": rmse**2, "absolute_error": crps}
    if members > 1:
        series |= {"crps": crps, "variance": rmse**2 * spread_skill**2 / (1 + spread_skill**2 / members)}
    # Forecast and truth have the same anomaly variance, so the ACC falls as the RMSE grows.
    final_errors = [compute_ifs_score("rmse", variable)[-1] for variable in load_reported().headline]
    variance = np.ones_like(rmse) * np.square(final_errors)
    series |= {"forecast_anomaly": variance, "truth_anomaly": variance}
    series["anomaly_product"] = variance - rmse**2 / 2
    modulation = 1 + 0.1 * np.sin(2 * np.pi * np.arange(732, dtype="f4") / 61)[:, None, None]  # with mean 1
    np.savez(
        directory / "starts.npz", **{k: modulation * v[:lead_count].astype("f4") for k, v in series.items()}
    )
    record = read_record(template / "system.json", 1) | {"lineage": lineage, "members": members}
    std = np.ones(len(record["channels"]))
    std[[record["headline"][label] for label in load_reported().headline]] = STANDARD_DEVIATIONS
    write_system_record(
        directory, record | {"lead_hours": record["lead_hours"][:lead_count], "std": std.tolist()}
    )


def copy_scores(source, directory, series=None, **changes):
    """Hard-link the scores in `source` into `directory`, with a new starts.npz or changes to system.json.

    A change to None removes the key.
    """
    replaced = ["system.json", CHECKSUMS_FILE, MANIFEST_FILE, *["starts.npz"] * bool(series)]
    ignore = shutil.ignore_patterns(*replaced)
    shutil.copytree(source, directory, copy_function=os.link, ignore=ignore, dirs_exist_ok=True)
    if series:
        np.savez(directory / "starts.npz", **series)
    record = read_record(source / "system.json", 1) | changes
    write_system_record(
        directory, {key: value for key, value in record.items() if changes.get(key, 0) is not None}
    )
    return directory


def replace_scores(job, parent_directory, names=None, series=None, **changes):
    """Return `job` with the systems `names` (default: all) on the result of `copy_scores`."""
    systems = dict(job.systems)
    for name in names or systems:
        directory = copy_scores(systems[name].directory, parent_directory / name, series, **changes)
        systems[name] = systems[name].model_copy(update={"directory": directory})
    return job.model_copy(update={"systems": systems})


def write_stored(source, directory, ratio, starts, leads, omitted):
    """Write stored forecasts with `ratio` times the errors in `source`, on a subset of its cells."""
    record = read_record(source / "system.json", 1)
    mask = [label not in omitted for label in record["headline"]]
    powers = {"squared_error": 2, "variance": 2, "absolute_error": 1, "crps": 1}
    with np.load(source / "starts.npz") as arrays:
        series = {key: arrays[key][starts, leads][..., mask] * ratio ** powers.get(key, 0) for key in arrays}
    headline = {label: index for label, index in record["headline"].items() if label not in omitted}
    coverage = {"starts": record["starts"][starts], "lead_hours": record["lead_hours"][leads]}
    copy_scores(source, directory, series, headline=headline, lineage=[], **coverage)


def write_acoustic_scores(directory, lineage, one_step, rollout):
    """Write the VRMSEs `one_step` and `rollout`. The Well's is three times as high in one window of ten."""
    record = {
        "dataset": "acoustic_scattering_inclusions",
        "simulated": False,
        "shape": [256, 256],
        "channels": ["pressure", "velocity_x", "velocity_y"],
        "statics": ["log_density", "speed_of_sound"],
        "frames": 102,
        "trajectories": {"train": 2800, "validation": 400, "test": 400},
        "history": 6,
        "rollout_start": 17,
        "lineage": lineage,
    }
    write_system_record(directory, record)
    channels, owners = np.array([0.5, 1, 1.5], "f4"), np.arange(400).repeat(96)
    modulation = 1 + 0.2 * np.sin(
        np.pi * (np.arange(400) + 0.5) / 20
    )  # by trajectory, with mean and median 1
    rollouts = modulation[:, None, None] * rollout[:, None] * channels
    np.savez(
        directory / "vrmse.npz",
        one_step=np.tile([3] + [1] * 9, 3840)[:, None] * one_step * channels,
        owners=owners,
        rollout=np.ones((400, 1, 1)) * rollout[:30, None] * channels,
        paper_one_step=modulation[owners, None] * one_step * channels,
        paper_rollout=rollouts,
    )
    fields = np.ones((4, 2, 256, 256), "f4") * np.array([3, 1], "f4")[:, None, None]
    np.savez(directory / "maps.npz", fields=fields, steps=[1, 6, 12, 30], static=fields[0, :1])
    steps, radius = np.array([5, 20, 35, 50, 65]), np.hypot(*np.mgrid[-20:44, -40:24].astype("f4"))
    phases = steps[:, None, None] / 5 + np.array([0.05, 0])[:, None] + np.arange(3)
    waves = np.sin(radius / 4 - phases[..., None, None].astype("f4"))
    np.savez(directory / "trajectory.npz", fields=waves, steps=steps, first_frame=17)
    (directory / "vrmse.csv").write_text("protocol,step,variable,mean,median\n")
