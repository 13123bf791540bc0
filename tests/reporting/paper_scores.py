"""Score directories for all the paper's systems, whose gains, spread/skill and costs equal the paper's."""

import contextlib
from functools import cache

import numpy as np

from otter.reporting.reported import load_curves, load_reported
from otter.reporting.rivals import collect_rivals, load_published_scores
from tests.reporting import synthetic
from tests.reporting.planning import Report
from tests.reporting.synthetic import HOURS

PAPER = load_reported()
PIPELINES = {"otter_crps": PAPER.pipelines["otter_ensemble"]}
PIPELINES["otter_scratch"] = PAPER.pipelines["otter_scratch_ensemble"]
STAGES = {stage.system: stage for pipeline in PIPELINES.values() for stage in pipeline.stages}
STUDIES = {name: result for study in PAPER.studies.values() for name, result in study.items()}
# Each row's own cost in A100-days. Those that the paper omits make its totals come out.
DAYS = {name: stage.a100_days for name, stage in STAGES.items()}
DAYS |= {name: DAYS["base"] * ablation.cost for name, ablation in PAPER.ablations.items()}
DAYS |= {name: 1.95 * ablation.cost for name, ablation in PAPER.acoustics.ablations.items()}
DAYS |= {"otter": 0.3, "otter_xl": 1.225, "xl_crps": 5.225, "otter_xl_crps": 5, "acoustics": 1.95}
DAYS |= {"crps_adaln": 2.8, "otter_adaln": 1.5}


def interpolate_curves(curves):
    """Return `curves` at each of HOURS, as (lead, variable). Earlier leads repeat the first."""
    columns = [
        sorted((h, v[0]) for (name, h), v in curves.items() if name == label) for label in PAPER.headline
    ]
    return np.stack([np.interp(HOURS, *zip(*column)) for column in columns], 1)


@cache
def get_ifs_scores(metric):
    return interpolate_curves(load_published_scores().scores[metric]["hres" if metric == "rmse" else "ens"])


def adjust_rmse(rmse, reference, gain, window, adjustable):
    """Scale `rmse` at the leads `adjustable`, so that its gain over `reference` within `window` is `gain`."""
    target = (1 - gain / 100) * len(PAPER.headline)
    fixed, free = (
        (rmse[window & m].sum(0) / reference[window].sum(0)).sum() for m in (~adjustable, adjustable)
    )
    return rmse * np.where(window & adjustable, (target - fixed) / free, 1)[:, None]


def compute_rmse(name):
    ifs = get_ifs_scores("rmse")
    if name in load_curves(9):
        rmse = ifs * (1 - interpolate_curves(load_curves(9)[name]) / 100)
        window = (HOURS >= 24) & (HOURS <= 72)
        return adjust_rmse(rmse, ifs, PAPER.find_model(name).gain, window, HOURS % 12 > 0)
    base = compute_rmse("otter") * (1.01 + HOURS[:, None] / 3000)
    if not (ablation := PAPER.ablations.get(name)):
        return base * {"persistence": 4, "climatology": 5}.get(name, 1)
    gain = ablation.gain if ablation.gain_6_to_24h is None else ablation.gain_6_to_24h
    return adjust_rmse(base * (1 - ablation.gain / 100), base, gain, HOURS <= 24, HOURS < 24)


def compute_ensemble_curves(name):
    """Return the CRPS gain and the spread/skill of the ensemble `name`, each as (lead, variable)."""
    gains, ratios = load_curves(14) | load_curves(16), load_curves(15) | load_curves(17)
    row, _, rate = name.partition("_lr")
    shape = row if row in gains else "otter_crps"
    gain, ratio = interpolate_curves(gains[shape]), interpolate_curves(ratios[shape])
    if name in gains:
        return gain, ratio
    if name in load_curves(11):
        crps, five = (load_curves(11)[system] for system in (name, "otter_crps_5_members"))
        factors = np.interp(HOURS, *zip(*((cell[1], crps[cell][0] / five[cell][0]) for cell in crps)))
        return 100 - (100 - gain) * factors[:, None], ratio
    expected = STUDIES.get(name) or STAGES.get(name) or PAPER.find_model(name)
    if row in PIPELINES:
        expected = PIPELINES[row].pooled[["1e-06", "2e-06", "5e-06"].index(rate)]
    days = (HOURS % 24 == 0) & np.less_equal(HOURS, 72 if name in STUDIES else 240)
    expected_gain = expected.gain if expected else -1 if name == "crps_adaln" else 4
    expected_ratio = getattr(expected, "spread_skill", ratio[days].mean())
    return gain + expected_gain - gain[days].mean(), ratio * expected_ratio / ratio[days].mean()


class PaperValues(synthetic.Values):
    """With `is_worse`, errors and costs are higher, those of variants more so, and spreads are too low."""

    device = "NVIDIA A100 80GB PCIe"

    def __init__(self, is_worse=False):
        self.is_worse = is_worse

    def compute_factor(self, name, common, variant):
        is_variant = name in {*PAPER.ablations, *PAPER.acoustics.ablations, "crps_scratch"}
        return common * variant**is_variant if self.is_worse else 1

    def compute_scores(self, name, members):
        factor = self.compute_factor(name, 1.04, 1.1)
        rmse = factor * compute_rmse(name)
        if members == 1:
            return rmse, 0.75 * rmse, None
        gain, ratio = compute_ensemble_curves(name)
        factor *= 1 + 0.2 / members * self.is_worse
        return rmse, factor * get_ifs_scores("crps") * (1 - gain / 100), ratio * (0.8 if self.is_worse else 1)

    def compute_vrmse(self, name):
        paper, steps = PAPER.acoustics, np.arange(1, 86) ** 1.2
        early, late = (r.otter / steps[r.steps[0] - 1 : r.steps[1]].mean() for r in paper.rollouts)
        one_step, rollout = paper.otter, steps * np.where(np.arange(85) < 20, early, late)
        if ablation := paper.ablations.get(name):
            one_step, rollout = (
                one_step * (1 - ablation.gain / 100),
                rollout * (1 - ablation.rollout_gain / 100),
            )
        factor = 10 if "persistence" in name else self.compute_factor(name, 4, 2)
        return factor * one_step, factor * rollout

    def get_device_days(self, run):
        return DAYS.get(run.row, 1) * self.compute_factor(run.row, 1.5, 1.5)

    def get_final_loss(self, run):
        loss = run.row in STAGES and STAGES[run.row].training_loss
        return (loss or 0.3) * self.compute_factor(run.row, 1.04, 1.1)


def write_paper_scores(root, is_worse=False, **overrides):
    """Write the paper preset's scores under `root`. The paths of the returned `Report` are relative to it."""
    with contextlib.chdir(root):
        report = Report("paper", **overrides)
        synthetic.write_scores(report.plan, root, PaperValues(is_worse))
        if path := report.begin_rivals():
            collect_rivals("published", PAPER.grid, PAPER.year, report.config.scoring.headline, path)
        assert report.jobs
    return report
