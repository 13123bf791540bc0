import pytest

from otter.artifacts.spec import ArtifactSpec, Kind
from otter.pipeline.data_sizes import measure_data_sizes
from otter.pipeline.estimate import _format_recipes, simulate_schedule
from otter.pipeline.projection import count_training_steps
from tests.pipeline.plans import build_plan


def test_the_schedule_starts_the_longest_chain_first():
    first, second, base = (ArtifactSpec(Kind.TRAINING, name, name) for name in ("first", "second", "base"))
    child = ArtifactSpec(Kind.TRAINING, "child", "child", inputs=(base,))
    runs = {first: (2, 1), second: (2, 1), base: (3, 1), child: (4, 2)}
    assert [simulate_schedule(runs, gpu_count) for gpu_count in (2, 4)] == [8, 7]


def test_custom_rows_count_towards_neither_recipe():
    def format_recipes(**runs):
        plan = build_plan("paper", plus=True, runs=runs)
        return list(_format_recipes(plan, dict.fromkeys(plan.artifacts.runs.values(), 1)))

    runs = {"mine": {"model": {"width": 768}}, "tuned": {"stage": "crps", "parent": "plus", "ours": True}}
    # The paper has four single runs and four sweeps of three rates. We have four and two.
    assert [line.split(": ")[1].split()[0] for line in format_recipes()] == ["16.0", "10.0"]
    assert format_recipes(**runs) == format_recipes()


@pytest.mark.parametrize(
    ("variant", "gigabytes", "windows"),
    [("inclusions", 290.7, 2800 * 96), ("discontinuous", 161.5, 1600 * 96), ("maze", 318.8, 1600 * 196)],
)
def test_the_size_of_a_task_is_known_before_its_download(variant, gigabytes, windows):
    plan = build_plan("paper", tasks={"acoustics": {"dataset": f"acoustic_scattering_{variant}"}})
    sizes = measure_data_sizes(plan)
    assert sizes["acoustics"].bytes / 1e9 == pytest.approx(gigabytes, abs=0.1)
    assert count_training_steps(plan.experiment.runs["acoustics"], sizes) == 10 * windows / 32
