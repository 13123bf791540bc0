"""Fail when a stage computes something other than expected.json records.

Regenerate that file with `python -m tests.regression.test_stages [STAGE ...]` (default: all stages).
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.regression import stages

EXPECTED_PATH = Path(__file__).with_name("expected.json")
STAGES = [name.removeprefix("compute_") for name in vars(stages) if name.startswith("compute_")]
# Relative to a fingerprint's norm. Instruction sets and thread counts move training by 4e-5, others by 2e-6.
TOLERANCE, TRAINING_TOLERANCE = 2e-5, 5e-4
FINGERPRINT_SIZE = 4
REMEDY = (
    "If that is intended, raise the stage's version number so that users' results are recomputed, "
    "and run `python -m tests.regression.test_stages STAGE`."
)


def compute_fingerprint(values):
    """Return a few sums of `values` with seeded weights, or `values` if there are only a few."""
    values = np.nan_to_num(np.asarray(values, float).ravel(), nan=1)
    if len(values) > FINGERPRINT_SIZE:
        values = np.random.RandomState(0).randn(FINGERPRINT_SIZE, len(values)) @ values
    return [float(f"{value:.8g}") for value in values]


def run_stage(stage, directory):
    arrays = getattr(stages, f"compute_{stage}")(directory)
    return {label: compute_fingerprint(values) for label, values in arrays.items()}


@pytest.mark.parametrize("stage", STAGES)
def test_stage_computes_the_recorded_values(stage, tmp_path):
    actual, expected = run_stage(stage, tmp_path), json.loads(EXPECTED_PATH.read_text())[stage]
    assert actual.keys() == expected.keys(), REMEDY
    tolerance = TRAINING_TOLERANCE if stage == "training" else TOLERANCE
    for label, values in expected.items():
        approximate = pytest.approx(values, abs=tolerance * np.linalg.norm(values))
        assert actual[label] == approximate, f"'{label}' of stage '{stage}' changed. {REMEDY}"


def write_expected(stage_names):
    expected = json.loads(EXPECTED_PATH.read_text())
    for stage in stage_names:
        with tempfile.TemporaryDirectory() as directory:
            expected[stage] = run_stage(stage, Path(directory))
    sections = (
        f'"{stage}": {{\n' + ",\n".join(f'  "{label}": {values}' for label, values in expected[stage].items())
        for stage in STAGES
    )
    EXPECTED_PATH.write_text("{\n" + "\n},\n".join(sections) + "\n}\n}\n")


if __name__ == "__main__":
    write_expected(sys.argv[1:] or STAGES)
