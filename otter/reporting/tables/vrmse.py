"""The scores of a task other than the weather, and their table."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np

from otter.config.tasks import ACOUSTICS, CELLS, RELEASES, SPLIT_DIRECTORIES, WINDOWS
from otter.core.jobs import DrawJob
from otter.reporting.cost import Cost
from otter.reporting.gains import MIN_BLOCK_COUNT, summarise_gain, summarise_seed_gains
from otter.reporting.reported import load_reported
from otter.reporting.results import describe_recipes, get_recipe
from otter.reporting.system import read_score_records
from otter.reporting.tables.formats import Pattern, Row, Table

Statistic = Literal["mean", "median"]
# The steps of the paper's rollouts that it averages, counted from 1, with both ends included.
PAPER_WINDOWS = {"steps_1_20": (1, 20), "steps_21_60": (21, 60)}
PAPER_ROLLOUT_START = 17
PAPER_QUANTITIES = ("one_step", *PAPER_WINDOWS, "rollout")


class TaskScores:
    """One system's score directory. Each VRMSE is the mean over channels, and The Well's unless named."""

    def __init__(self, job: DrawJob, name: str) -> None:
        entry = job.task_systems[name]
        self.job, self.label, self.directory = job, entry.label, entry.directory
        self.beyond_paper = entry.beyond_paper
        self.record, costs = read_score_records(entry)
        self.name = name if self.record["lineage"] else "persistence"
        self.simulated: bool = self.record["simulated"]
        self.source = "this run (simulated data)" if self.simulated else "this run"
        self.cost = Cost(tuple(costs.values()), job.analysis.a100_factors)
        with np.load(self.directory / "vrmse.npz") as arrays:
            self.one_step: np.ndarray = arrays["one_step"].mean(-1, dtype=float)  # (window,)
            self.rollout: np.ndarray = arrays["rollout"].mean(-1, dtype=float)  # (trajectory, step)
            self.paper_arrays: dict[str, np.ndarray] = {
                name: arrays[f"paper_{name}"].mean(-1, dtype=float)
                for name in ("one_step", "rollout")
                if f"paper_{name}" in arrays
            }
            # The row of `rollout` that each window belongs to.
            self._owners = np.unique(arrays["owners"], return_inverse=True)[1] if self.paper_arrays else None
        self.rollout_start: int | None = self.record.get("rollout_start")

    def get_paper_samples(self, quantity: str) -> np.ndarray | None:
        """Return the paper's VRMSE of each window for "one_step", and of each trajectory otherwise.

        `quantity` is one of PAPER_QUANTITIES. None: it was not scored, or the rollouts end too early.
        """
        if quantity == "one_step" or (rollout := self.paper_arrays.get("rollout")) is None:
            return self.paper_arrays.get(quantity)
        first, last = PAPER_WINDOWS.get(quantity, (1, rollout.shape[1]))
        return np.asarray(rollout[:, first - 1 : last].mean(1)) if last <= rollout.shape[1] else None

    def compute_paper_vrmse(self, quantity: str, statistic: Statistic = "mean") -> float | None:
        """Return the mean or median of `get_paper_samples`. The paper does not name its statistic."""
        samples = self.get_paper_samples(quantity)
        if samples is None:
            return None
        return float(np.mean(samples) if statistic == "mean" else np.median(samples))

    def describe_paper_rollouts(self) -> str:
        """Return where the paper's rollouts start and how long they are, or why there are none."""
        if (rollout := self.paper_arrays.get("rollout")) is None:
            return (
                f"No rollout starts at frame {self.rollout_start} (rollout_start): the trajectories have "
                f"{self.record['frames']} frames, of which the first {self.record['history']} are inputs."
            )
        return f"Rollouts first predict frame {self.rollout_start}, and have {rollout.shape[1]} steps."

    def sum_by_trajectory(self, quantity: str) -> np.ndarray | None:
        """Return the sum of `get_paper_samples` for each trajectory."""
        samples = self.get_paper_samples(quantity)
        if samples is None or self._owners is None or quantity != "one_step":
            return samples
        return np.bincount(self._owners, samples)

    @cached_property
    def statistics(self) -> dict[str, float]:
        return {"mean": float(self.one_step.mean()), "median": float(np.median(self.one_step))}

    def average_steps(self, first: int, last: int) -> float | None:
        return float(self.rollout[:, first - 1 : last].mean()) if last <= self.rollout.shape[1] else None

    @property
    def provenance_note(self) -> str:
        return (
            f"{'SIMULATED DATA. ' if self.simulated else ''}This run: preset {self.job.preset}, "
            f"{self.record['dataset'].replace('_', ' ')}, grid {'x'.join(map(str, self.record['shape']))}, "
            f"{len(self.rollout)} test trajectories."
        )

    @property
    def paper_mismatch(self) -> str | None:
        """How the data or the protocol differs from the paper's, or None. It ignores the model."""
        record, dataset = self.record, load_reported().acoustics.dataset
        release = RELEASES[dataset]
        if self.simulated:
            return "the data is simulated"
        if record["dataset"] != dataset:
            return f"the data is not {dataset}"
        counts = {split: release.count_trajectories(split) for split in SPLIT_DIRECTORIES}
        if [record[key] for key in ("shape", "frames", "trajectories")] != [
            [CELLS, CELLS],
            release.frames,
            counts,
        ]:
            return "the files are not the whole published set"
        if len(self.rollout) < release.count_trajectories("test"):
            return "only some of the test trajectories are scored"
        if self.rollout_start != PAPER_ROLLOUT_START:
            return f"the task's rollout_start is not {PAPER_ROLLOUT_START}"
        return None


@np.errstate(invalid="ignore", divide="ignore")
def _summarise_paired_gain(pairs: list[tuple[TaskScores, TaskScores]], quantity: str) -> Row:
    """Return the gain in percent over `pairs`, with an interval that resamples all their trajectories."""
    sums = [[system.sum_by_trajectory(quantity) for system in pair] for pair in pairs]
    if any(values is None for pair in sums for values in pair):
        return summarise_gain(None) | {"gain_seed_std": None}
    totals = np.array(sums)  # (seed, variant or control, trajectory)
    count = totals.shape[2]
    sample_count = pairs[0][0].job.analysis.bootstrap_samples if count >= MIN_BLOCK_COUNT else 0
    counts = np.random.default_rng(0).multinomial(count, [1 / count] * count, sample_count)
    variants, controls = (totals @ np.vstack([np.ones(count), counts]).T).swapaxes(0, 1)
    return summarise_seed_gains(100 * (1 - variants / controls))


def build_task_ablation_rows(job: DrawJob) -> list[Row]:
    """Return a row for each of `job.ablations` that compares `job.task_systems`, by the paper's VRMSE."""
    rows = []
    comparisons = {name: c for name, c in job.ablations.items() if c.pairs[0][0] in job.task_systems}
    names = {name for comparison in comparisons.values() for pair in comparison.pairs for name in pair}
    systems = {name: TaskScores(job, name) for name in names}
    for name, comparison in comparisons.items():
        pairs = [(systems[variant], systems[control]) for variant, control in comparison.pairs]
        cost, control_cost = (sum_costs(side) for side in zip(*pairs))
        (variant, control), paper = pairs[0], load_reported().acoustics.ablations.get(name)
        row: Row = {"ablation": name, "label": comparison.label, "source": variant.source}
        row |= {"against": control.name, "against_label": control.label, "seeds": len(pairs)}
        for quantity in ("one_step", "rollout"):
            columns = _summarise_paired_gain(pairs, quantity)
            row |= {f"{quantity}_{column}": value for column, value in columns.items()}
        row |= {
            "relative_cost": cost.compute_ratio(control_cost),
            "relative_flops": cost.flops and control_cost.flops and cost.flops / control_cost.flops,
            "changes": "; ".join(comparison.changes),
            "matches_paper": comparison.matches_paper,
            "resized": bool(paper) and not comparison.matches_paper,
            "group": paper and paper.group,
            "paper_label": paper and paper.label,
            "paper_one_step_gain": paper and paper.gain,
            "paper_rollout_gain": paper and paper.rollout_gain,
            "paper_relative_cost": paper and paper.cost,
        }
        rows.append(row)
    return rows


def sum_costs(systems: Sequence[TaskScores]) -> Cost:
    return Cost(tuple(run for system in systems for run in system.cost.runs), systems[0].cost.factors)


def _build_system_row(system: TaskScores) -> Row:
    row: Row = {
        "system": system.name,
        "label": system.label,
        "source": system.source,
        "dataset": system.record["dataset"],
        **{f"vrmse_{name}": value for name, value in system.statistics.items()},
        **{f"vrmse_{a}_{b}": system.average_steps(a, b) for a, b in WINDOWS},
        "windows": len(system.one_step),
    }
    if system.cost.runs:
        row |= {"parameters": system.cost.runs[-1]["parameters"], **system.cost.to_columns()}
        row["recipe"] = get_recipe(system)
    for quantity in PAPER_QUANTITIES if system.paper_arrays else ():
        row[f"protocol_vrmse_{quantity}"] = system.compute_paper_vrmse(quantity)
        row[f"protocol_vrmse_{quantity}_median"] = system.compute_paper_vrmse(quantity, "median")
    return row


def _build_reported_row(label: str) -> Row:
    paper, name = load_reported().acoustics, label.lower()
    row: Row = {"system": f"{name}_reported", "label": label, "source": "reported"}
    row["paper_vrmse"] = getattr(paper, name)
    return row | {"paper_vrmse_{}_{}".format(*r.steps): getattr(r, name) for r in paper.rollouts}


def build_vrmse_table(job: DrawJob) -> Table:
    """Columns that begin with `paper_` are the paper's values, and with `protocol_` use its protocol."""
    systems = [TaskScores(job, name) for name in job.task_systems]
    primary, rows = systems[0], list(map(_build_system_row, systems))
    columns: dict[str, Pattern] = {
        "Model": "{label}",
        "Source": "{source}",
        "Paper's VRMSE: one step": ("{protocol_vrmse_one_step:.4f}", "{paper_vrmse:.4f}"),
        "Its median": "{protocol_vrmse_one_step_median:.4f}",
        **{
            f"Steps {a}-{b}": (f"{{protocol_vrmse_{name}:.4f}}", f"{{paper_vrmse_{a}_{b}:.4f}}")
            for name, (a, b) in PAPER_WINDOWS.items()
        },
        "Whole rollout": "{protocol_vrmse_rollout:.4f}",
        "The Well's VRMSE: one step": "{vrmse_mean:.4f}",
        "One step: median": "{vrmse_median:.4f}",
        **{f"Steps {a}:{b}": f"{{vrmse_{a}_{b}:.4f}}" for a, b in WINDOWS},
        "Parameters": "{parameters:,}",
        "Device time": "{device_time:s}",
        "A100-days": "{a100_days:.3g}",
    }
    notes = [
        primary.provenance_note + describe_recipes(systems),
        f"VRMSE is the mean over {', '.join(primary.record['channels']).replace('_', ' ')}. One step: all "
        f"{len(primary.one_step):,} windows. The Well's rollouts start from each trajectory's first "
        f"{primary.record['history']} frames.",
    ]
    if primary.paper_arrays:
        definition = "The paper's VRMSE has epsilon 1e-6 instead of 1e-7, and the biased variance."
        notes.append(f"{definition} {primary.describe_paper_rollouts()}")
    notes.append(sum_costs(systems).describe_conversion())
    if job.task == ACOUSTICS:
        rows += map(_build_reported_row, ("Otter", "Walrus"))
        notes.append("The reported values are the paper's, which quotes Walrus's and names no statistic.")
        if reason := primary.paper_mismatch or next(iter(job.task_systems.values())).paper_mismatch:
            notes.append(f"This run does not test them: {reason}.")
    return Table(f"VRMSE on {job.task}", rows, columns, notes)
