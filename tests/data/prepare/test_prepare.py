"""From files to a dataset: the store, the statistics, the selection and the climatology."""

import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

from otter.config.dataset import Selection
from otter.config.record import compute_digest
from otter.core.jobs import DataSource
from otter.data import climatology
from otter.data.io import reader
from otter.data.io.digests import identify_files
from otter.data.opening import open_dataset
from otter.data.prepare.frames import FrameIndex, fill_slice, index_source, join_slices
from otter.data.prepare.selection import select_layout
from otter.data.store import FrameArray
from otter.runtime.errors import OtterError
from tests.data.samples import (
    MSL,
    STEP,
    T2M,
    W,
    create_weather,
    prepare_dataset,
    save_dataset,
    stack_channels,
)

FRAME_BYTES = 4 * 4 * 84


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 7 * FRAME_BYTES)


@pytest.fixture
def unsynced_writes(monkeypatch):
    """Write frames without the temporary file and fsync, which dominate the time for many small frames."""

    def write_frame(self, index, frame):
        self.directory.mkdir(exist_ok=True)
        self.get_path(index).write_bytes(np.ascontiguousarray(frame, "<f4").data)

    monkeypatch.setattr(FrameArray, "write", write_frame)


def create_local_source(path):
    cache = path.with_name("contents.json")
    content = compute_digest(list(identify_files(str(path), cache)[0]))
    return DataSource(location=str(path), attempts=1, content=content, cache=cache)


def scan_dataset(directory, data):
    return reader.Reader.from_inputs([str(save_dataset(data, directory / "in.nc"))], directory).scan(None)


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    return scan_dataset(tmp_path_factory.mktemp("catalogue"), create_weather())


def test_store_equals_source_and_short_series_has_hourly_climatology(tmp_path, small_blocks):
    data = create_weather().assign(
        lsm=lambda d: (d[T2M] > 280).drop_attrs().astype(float)[[0] * 60].assign_coords(time=d.time)
    )
    dataset, _ = prepare_dataset(tmp_path, data, slices=3)
    store = xr.load_dataset(next(tmp_path.rglob("fields.zarr")), engine="zarr")
    assert np.array_equal(dataset.read(0, 60), stack_channels(data))
    assert np.array_equal(store.state, stack_channels(data))
    assert np.array_equal(store.time, data.time) and np.array_equal(dataset.times, data.time)
    assert store.channel.values.tolist() == [f"{W}_500", f"{W}_850", T2M, MSL]
    assert np.array_equal(store.land_sea_mask, data.lsm[0]) and np.array_equal(dataset.static[0], data.lsm[0])
    expected = stack_channels(data.isel(time=slice(44)).groupby("time.hour").mean())
    times = np.datetime64("2031-07-01T00") + STEP * np.arange(4)
    np.testing.assert_allclose(dataset.read_climatology(times), expected, rtol=1e-6, atol=1e-7)


def test_statistics_use_valid_training_frames_for_any_slice_count(tmp_path, small_blocks, unsynced_writes):
    data = create_weather()
    data[T2M][44:] += 0.5
    data[W][20, 0] = np.nan
    path = save_dataset(data.drop_isel(time=30), tmp_path / "weather.nc")
    split = {"train": ["2020-01-01", "2020-01-11"], "validation": "2020-01-12", "test": ["2020-01-13", 2020]}
    one, many = (
        prepare_dataset(tmp_path / str(n), path, slices=n, split=split)[0].statistics for n in (1, 12)
    )
    values = stack_channels(data)[:44].astype(float)
    values[[20, 30]] = np.nan
    np.testing.assert_allclose(one.mean, np.nanmean(values, (0, 2, 3)), rtol=1e-12)
    np.testing.assert_allclose(one.std, np.nanstd(values, (0, 2, 3)), rtol=1e-12)
    np.testing.assert_allclose(one.increment_std, np.nanstd(np.diff(values, axis=0), (0, 2, 3)), rtol=1e-12)
    assert all(np.array_equal(value, vars(many)[name]) for name, value in vars(one).items())


@pytest.mark.parametrize("grid", ["12x7", "8x4"])
def test_constant_field_gets_unit_std_and_small_field_keeps_its_scale(tmp_path, unsynced_writes, grid):
    data = create_weather()
    data[MSL][:] = 101325
    data["q"] = (2.7e-6 + 3.6e-6 * data[W]).assign_attrs(units="kg kg**-1")
    data["lsm"] = xr.zeros_like(data[T2M][0].drop_vars("time")).drop_attrs()
    dataset, _ = prepare_dataset(tmp_path, data, grid=grid)
    statistics = dataset.statistics
    assert (statistics.std[-1], statistics.increment_std[-1], statistics.static_std[0]) == (1, 1, 1)
    assert (dataset.read(0, 44)[:, 0] / statistics.std[0]).std() == pytest.approx(1, rel=1e-6)
    assert dataset.timeline.valid_frames.all()


@pytest.mark.parametrize(("hours", "first", "step", "second"), [(1, 2, 6, 12), (3, 0, 6, 6), (12, 0, 12, 12)])
def test_step_is_inferred_from_files(tmp_path, hours, first, step, second):
    data = create_weather(200, f"2020-01-01T{first:02d}", step=np.timedelta64(hours, "h"))
    layout = select_layout(scan_dataset(tmp_path, data), Selection())
    assert layout.task.step_hours == step and layout.times[1] == np.datetime64(f"2020-01-01T{second:02d}")


def test_grid_finer_than_240x121_is_regridded(tmp_path):
    data = create_weather(2)[[MSL]].isel(latitude=np.arange(181) // 26, longitude=np.arange(360) // 30)
    data = data.assign_coords(latitude=np.arange(-90, 91), longitude=np.arange(360))
    layout = select_layout(scan_dataset(tmp_path, data), Selection())
    assert layout.task.shape == (121, 240) and "from 360x181 to 240x121" in layout.notes[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variables": ["t2m", "u10"]}, "lacks 10m_u_component_of_wind. It .* vertical_velocity, 2m_temp"),
        ({"levels": [100, 150, 500]}, f"lacks {W} at 100, 150 hPa"),
        ({"statics": ["land_sea_mask"]}, "lacks land_sea_mask"),
        ({"period": 2019}, r"period \(2019-01-01 00:00 to 2019-12-31 23:59\) is empty.* covers 2020-01-01"),
        ({"step_hours": 3}, "a frame every 6 h"),
    ],
)
def test_selection_error_names_what_is_missing(catalogue, settings, message):
    with pytest.raises(OtterError, match=message):
        select_layout(catalogue, Selection.model_validate(settings))


def test_empty_split_period_is_rejected(tmp_path, unsynced_writes):
    split = {"train": [2019, "2020-01-10"], "test": ["2020-01-11", 2020], "validation": 2021}
    message = r"validation period \(2021-01-01 00:00 to 2021-12-31 23:59\) is empty.*00:00 to 2020-01-15"
    with pytest.raises(OtterError, match=message):
        prepare_dataset(tmp_path, create_weather(), split=split)


def test_free_space_is_checked_first(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with pytest.raises(OtterError, match=r"needs 8.6e-05 GB more, and .* has 5e-05 GB free"):
        prepare_dataset(tmp_path, create_weather())
    assert not list(tmp_path.rglob("fields.zarr"))


def test_truncated_or_corrupt_frame_is_rejected_and_only_its_block_is_rewritten(tmp_path, small_blocks):
    path = save_dataset(create_weather(28), tmp_path / "weather.nc")
    dataset, _ = prepare_dataset(tmp_path, path)
    (index_path,) = tmp_path.rglob("index.npz")
    state = FrameIndex.open(index_path).state
    inodes = [state.get_path(n).stat().st_ino for n in range(28)]
    state.get_path(9).write_bytes(b"cut")
    state.get_path(12).write_bytes(bytes(FRAME_BYTES))
    with pytest.raises(OtterError, match=r"9\.0\.0\.0 is missing or truncated.*--forceall"):
        dataset.read(8, 3)
    with pytest.raises(OtterError, match=r"Corrupt frame .*12\.0\.0\.0: channel 0 has mean 0\.0, expected"):
        dataset.read(12, 1)
    assert not state.has_frame(12)
    with pytest.raises(OtterError, match=r"block from 2020-01-02 18:00 is incomplete.*--forceall"):
        join_slices(index_path, tmp_path / "moments.npz")
    prepare_dataset(tmp_path, path, slices=4)
    assert [n for n in range(28) if state.get_path(n).stat().st_ino != inodes[n]] == list(range(7, 14))
    assert np.array_equal(dataset.read(0, 28), stack_channels(create_weather(28)))


def test_files_that_change_during_a_run_are_rejected(tmp_path):
    source = create_local_source(save_dataset(create_weather(), tmp_path / "weather.nc"))
    save_dataset(create_weather(seed=1), tmp_path / "weather.nc")
    with pytest.raises(OtterError, match="changed during the run"):
        index_source(source, Selection(), tmp_path / "index.npz")


def test_aliases_replace_content_names_in_the_index(tmp_path):
    data, index_path = create_weather(8), tmp_path / "frames" / "index.npz"
    for n in range(2):
        save_dataset(data[[T2M]].isel(time=slice(4 * n, 4 * n + 4)), tmp_path / "in" / f"{n}.nc")
    source = create_local_source(tmp_path / "in")
    first, second = identify_files(source.location, source.cache)[0]
    source = source.model_copy(update={"aliases": {first: "~alias"}})
    index_source(source, Selection(), index_path)
    fill_slice(source, index_path, 1, 1, tmp_path / "slice.json", 1)
    index = FrameIndex.open(index_path)
    assert [part.file for part in index.layout.parts] == [second, "~alias"]
    assert np.array_equal(index.state.read(range(8))[:, 0], data[T2M])


def test_slice_memory_is_independent_of_frame_count(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 2**21)
    peaks = []
    for frames in (12, 60):
        path, index_path = tmp_path / f"{frames}.nc", tmp_path / str(frames) / "index.npz"
        source = DataSource(location=str(save_dataset(create_weather(frames), path)), attempts=1)
        index_source(source, Selection(grid="240x121"), index_path)
        tracemalloc.start()
        fill_slice(source, index_path, 1, 1, tmp_path / "slice.json", 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_climatology_uses_last_training_years(tmp_path, monkeypatch, unsynced_writes):
    monkeypatch.setattr(climatology, "MAX_YEARS", 1)
    data = create_weather(first="2019-12-27")
    dataset, _ = prepare_dataset(tmp_path, data)
    expected = stack_channels(data)[20:44:4].mean(0, dtype=float)
    np.testing.assert_allclose(dataset.read_climatology(dataset.times[:1])[0], expected, rtol=1e-6)


def test_long_series_has_weatherbench2_climatology(tmp_path, unsynced_writes):
    data = create_weather(1480, "2019-01-01", step=2 * STEP)[[T2M]]
    data[T2M].values += 10 * np.sin(np.arange(1480) / 116)[:, None, None]
    split = {"train": [2019, 2020], "validation": "2021-01-01", "test": "2021-01-02"}
    dataset, report = prepare_dataset(tmp_path, data, split=split)
    noon = data[T2M].values[1::2].astype(float)
    years = np.stack([noon[[*range(365), 364]], noon[365:731]])
    weights = np.concatenate([np.linspace(0, 1, 31), np.linspace(1, 0, 31)[1:]])
    for date, day in {"2021-01-01": 0, "2021-03-01": 59, "2024-03-01": 60, "2024-12-31": 365}.items():
        window = years[:, (day + np.arange(-30, 31)) % 366].mean(0)
        actual = dataset.read_climatology(np.array([f"{date}T12"], "datetime64[ns]"))[0, 0]
        np.testing.assert_allclose(actual, np.average(window, 0, weights), rtol=2e-7)
    assert "by hour of day and day of year" in report


@pytest.mark.slow
def test_demo_data_is_seeded_complete_and_predictable(dataset_path, tmp_path):
    dataset, report = open_dataset(dataset_path), dataset_path.with_name("data_report.md").read_text()
    shorter, _ = prepare_dataset(tmp_path / "a", None, "demo", simulation={"frames": 24})
    reseeded, _ = prepare_dataset(tmp_path / "b", None, "demo", simulation={"frames": 24, "seed": 1})
    assert dataset.simulated and "simulated" in report and "from 48x24 to 32x17" in report
    assert dataset.read(0, 1).shape == (1, 82, 17, 32) and dataset.static.shape == (5, 17, 32)
    assert np.array_equal(dataset.read(0, 24), shorter.read(0, 24)) and dataset.timeline.valid_frames.all()
    assert not np.allclose(reseeded.read(0, 1), shorter.read(0, 1), rtol=1e-3)
    # Increments are significant, and smooth enough that one predicts the next.
    assert np.median(dataset.statistics.increment_std / dataset.statistics.std) > 0.05
    increments = np.diff(dataset.read(0, 120)[:, 7], axis=0)
    assert np.corrcoef(increments[1:].ravel(), increments[:-1].ravel())[0, 1] > 0.8
