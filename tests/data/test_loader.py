import itertools
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from otter.config.load import load_config
from otter.config.record import Period
from otter.data import loader
from otter.data.loader import iterate_batches
from otter.data.windows import Timeline
from otter.runtime.errors import OtterError
from tests.data.samples import STEP, T2M, create_weather, prepare_dataset, stack_channels

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    data = create_weather().assign(
        lsm=lambda d: (d[T2M][0].drop_vars("time") > 280).astype(float).drop_attrs()
    )
    return prepare_dataset(tmp_path_factory.mktemp("data"), data)[0]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.sets(st.integers(0, 39), max_size=5),
    st.sets(st.integers(0, 39), max_size=5),
    st.integers(0, 4),
    st.integers(0, 4),
)
def test_starts_match_brute_force_search(missing, bad, history, leads):
    stored = [n for n in range(40) if n not in missing]
    times = np.datetime64("2020-01-01T00") + STEP * np.arange(40)
    spans = {"train": range(20), "test": range(20, 28), "validation": range(28, 40)}
    periods = {name: Period(first=times[span[0]], last=times[span[-1]]) for name, span in spans.items()}
    timeline = Timeline(times[stored], ~np.isin(stored, list(bad)), 6, periods)
    for split, span in spans.items():
        expected = []
        for index, start in enumerate(stored):
            targets = set(range(start + 1, start + leads + 1))
            window = {start, *range(start - history + 1, start), *targets}
            inside = {"train": window, "validation": targets or {start}, "test": {start}}[split]
            if window <= set(stored) - bad and inside <= set(span):
                expected.append(index)
        assert timeline.find_starts(split, history, leads).tolist() == expected


def test_paper_split_has_732_test_starts_with_ten_days_of_targets():
    config = load_config("paper").dataset
    times = np.arange(np.datetime64(config.period.first), np.datetime64(config.period.last), STEP)
    timeline = Timeline(times, np.ones(len(times), bool), 6, dict(config.split))
    assert (timeline.find_starts("test", 4, 40) % 2 == 0).sum() == 732
    assert times[timeline.find_starts("train", 4, 12)[-1] + 12] == np.datetime64("2019-12-31T18")
    starts = timeline.find_starts("train", 4, 1, Period.model_validate([2007, 2019]))
    assert times[starts[0]] == np.datetime64("2007-01-01T18")


def test_missing_window_error_names_the_periods(dataset):
    with pytest.raises(
        OtterError, match=r"train period \(2020-01-01.*narrowed to 2007-01-01.*covers 2020-01-01"
    ):
        dataset.find_starts("train", 4, 1, Period.model_validate(2007))
    with pytest.raises(IndexError):
        dataset.read(-1, 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("history", [0, 3])
def test_batches_are_yielded_in_request_order(dataset, history, device, monkeypatch):
    monkeypatch.setattr(loader, "TASK_BYTES", 4000)
    values = stack_channels(create_weather())
    requests = [([5 + n, 40 - n, 2][: 1 + n % 3], n % 4) for n in range(12)]
    batches = list(iterate_batches(dataset, requests, history, torch.device(device)))
    for (starts, leads), batch in zip(requests, batches, strict=True):
        assert np.array_equal(batch.history.cpu(), [values[s + 1 - history : s + 1] for s in starts])
        assert np.array_equal(batch.target.cpu(), [values[s + 1 : s + 1 + leads] for s in starts])
        assert np.array_equal(batch.static.cpu(), [dataset.static] * len(starts))
        assert batch.hours.tolist() == [14975 * 24 + 6 * s for s in starts]
        assert batch.hours.dtype == torch.float64


def test_prefetch_is_bounded_and_stops_when_closed(dataset):
    request_counter = itertools.count()
    stream = iterate_batches(dataset, (([5], 1) for _ in request_counter), 2, torch.device("cpu"))
    next(stream)
    stream.close()
    assert next(request_counter) == loader.PREFETCH_BATCHES + 1
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("loader")]
