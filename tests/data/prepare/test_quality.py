"""Detection of bad frames, and their exclusion from windows."""

from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

from otter.core.task import Channel, Task
from otter.data.io import reader
from otter.data.prepare.quality import find_defects
from otter.data.statistics import compute_moments
from otter.runtime.errors import OtterError
from tests.data.samples import MSL, T2M, W, create_weather, prepare_dataset, save_dataset

# Variable, index of the values, their replacement or a function of them, bad frames, and text in the report.
DEFECTS = [
    (W, (8, 0), np.nan, [8], f"2020-01-03 00:00 | 1 | {W}_500 is missing"),
    (W, (14, 1, 3, 3), np.nan, [14], f"{W}_850 has NaN or a fill value at 1 of 84"),
    (W, (16, 1, 3, 3), 9.97e36, [16], "fill value"),
    (MSL, (18, 3, 3), -np.inf, [18], "fill value"),
    (MSL, (20, 3, 3), -9999, [20], "outside the plausible"),
    (MSL, 22, lambda v: v[22] / 100, [22], "outside the plausible"),
    (T2M, 28, lambda v: v[28, ::-1], [28], f"{T2M} jumps"),
    (T2M, 35, lambda v: np.roll(v[35], 6, 1), [35], f"{T2M} jumps"),
    (T2M, slice(41, 44), lambda v: v[41:44, ::-1], [41, 42, 43], f"{T2M} jumps"),
    (MSL, 50, lambda v: v[49], [50], "repeats the frame before"),
    (W, (56, 0), 0, [56], f"{W}_500 is the same everywhere"),
]


def list_bad_frames(dataset):
    return np.flatnonzero(~dataset.timeline.valid_frames).tolist()


def detect_defects(data):
    """Run `find_defects` in memory on the surface variables of `data`."""
    names = [name for name in (T2M, MSL) if name in data]
    values = np.stack([data[name].values for name in names], 1)
    task = Task(
        channels=tuple(Channel(variable=name, units="1") for name in names),
        statics=(),
        latitude=tuple(data.latitude.values),
        longitude=tuple(data.longitude.values),
        step_hours=6,
    )
    arrays = {
        "times": data.time.values,
        "states": np.array(list(map(compute_moments, values))),
        "increments": np.array(list(map(compute_moments, values, np.roll(values, 1, 0)))),
    }
    return find_defects(task, arrays, {}, SimpleNamespace(read=values.__getitem__), 2)


def transform_frames(frames, transform=lambda values: values[:, ::-1]):
    data = create_weather()
    data[T2M].values[frames] = transform(data[T2M].values[frames])
    return data


def freeze_variables(*names):
    data = create_weather()
    for name in names:
        data[name].values[:] = data[name].values[0]
    return data


def test_windows_with_a_bad_frame_are_excluded_and_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 7 * 4 * 4 * 84)
    data = create_weather(90)
    for name, index, value, _, _ in DEFECTS:
        data[name].values[index] = value(data[name].values) if callable(value) else value
    dataset, report = prepare_dataset(tmp_path, data, slices=2, max_bad_fraction=0.2)
    bad_frames = [frame for *_, frames, _ in DEFECTS for frame in frames]
    assert list_bad_frames(dataset) == bad_frames
    rows = report.partition("## Bad frames")[2].partition("## Gaps")[0].strip().splitlines()[2:]
    for (*_, reason), row in zip(DEFECTS, rows, strict=True):
        assert reason in row
    starts = range(3, int(dataset.timeline.mask_period(dataset.timeline.periods["train"]).nonzero()[0][-1]))
    expected = [start for start in starts if set(bad_frames).isdisjoint(range(start - 3, start + 2))]
    assert dataset.find_starts("train", 4, 1).tolist() == expected
    assert f"| {len(expected)} | {len(starts) - len(expected)} | 0 |" in report
    assert np.isfinite(dataset.read_climatology(dataset.times)).all()
    assert np.isfinite(dataset.statistics.std).all()


@pytest.mark.parametrize(
    ("data", "frames", "reason"),
    [
        (freeze_variables(T2M, MSL), range(1, 60), "repeats the frame before"),
        (freeze_variables(MSL), range(1, 60), f"{MSL} repeats the frame before"),
        (xr.full_like(create_weather()[[T2M]], 280), range(60), f"{T2M} is the same everywhere"),
        (transform_frames(slice(1)), range(2), f"{T2M} jumps"),
        (transform_frames(slice(45, None)), range(44, 60), f"{T2M} is upside down from 2020-01-12 06:00 on"),
        (transform_frames(slice(10, None)), range(9, 60), "upside down from 2020-01-03 12:00 on"),
        (
            transform_frames(slice(45, None)).drop_isel(time=[43, 44]),
            range(43, 58),
            "upside down from 2020-01-12 06:00 on",
        ),
        (
            transform_frames(slice(45, None), lambda values: np.roll(values, 6, 2)),
            range(44, 60),
            "shifted by 180 degrees from 2020-01-12 06:00 on",
        ),
        (transform_frames(slice(50, None), lambda values: values + 20), range(49, 51), f"{T2M} jumps"),
    ],
)
def test_frozen_uniform_and_transformed_frames_are_detected(data, frames, reason):
    defects = detect_defects(data)
    assert list(defects) == list(frames) and reason in defects[frames[-1]]


def test_too_many_bad_frames_stop_preparation(tmp_path):
    data = transform_frames(slice(50, None))
    data[W][10:14, 0] = np.nan
    message = rf"(?s)15 of 60 frames are bad.*01-03 12:00 to 2020-01-04 06:00: {W}_500.*{T2M} is upside down"
    with pytest.raises(OtterError, match=message):
        prepare_dataset(tmp_path, data)
    assert not list(tmp_path.rglob("dataset.json"))
    dataset, _ = prepare_dataset(tmp_path, tmp_path / "weather.nc", max_bad_fraction=0.25)
    assert list_bad_frames(dataset) == [*range(10, 14), *range(49, 60)]


def test_fill_value_is_detected_before_regridding(tmp_path):
    data = create_weather(24).interp(latitude=np.linspace(-90, 90, 37), longitude=np.arange(0, 330, 5.0))
    data = data.assign_coords(longitude=np.arange(66) * 360 / 66)
    data[MSL][10, 5, 5] = 0
    assert list_bad_frames(prepare_dataset(tmp_path, data, grid="4x2", jump_factor=100)[0]) == [10]


def test_wrong_unit_is_rejected_before_any_frame_is_stored(tmp_path):
    data = create_weather()
    data[MSL].values /= 100
    with pytest.raises(OtterError, match=f"Every sampled frame is bad.*{MSL} spans"):
        prepare_dataset(tmp_path, data)
    assert not list(tmp_path.rglob("fields.zarr"))


def test_the_report_names_every_unused_field(tmp_path):
    data = create_weather(24)
    data["sst"] = data[T2M].clip(272).where(data.longitude > 0)
    data["snow"] = data[T2M]
    for name, settings in {"default": {}, "listed": {"variables": [W, T2M], "levels": [500]}}.items():
        report = prepare_dataset(tmp_path / name, data, **settings)[1]
        assert "undefined over land: sea_surface_temperature." in report and "Skipped snow: not a" in report
    assert f"only if the config lists them: {W} at 850 hPa, {MSL}." in report
    with pytest.raises(OtterError, match="Choose from") as error:
        prepare_dataset(tmp_path, data, variables=["xyz"])
    assert "sea_surface" not in str(error.value)
    with pytest.raises(OtterError, match="masked over land cannot be trained on"):
        prepare_dataset(tmp_path, data, variables=["sst"])


def test_unwritten_last_chunk_gives_no_start(tmp_path):
    data = create_weather(42)[[T2M, MSL]]
    data.to_zarr(tmp_path / "a.zarr", zarr_format=2, encoding={T2M: {"chunks": (10, 7, 12)}})
    (tmp_path / "a.zarr" / T2M / "4.0.0").unlink()
    dataset, report = prepare_dataset(tmp_path, tmp_path / "a.zarr")
    assert list_bad_frames(dataset) == [40, 41] and dataset.find_starts("test", 4, 0)[-1] == 39
    assert "The last complete frame is 2020-01-10 18:00" in report


def test_gaps_and_duplicates_are_reported(tmp_path):
    data = create_weather(30)
    save_dataset(data.isel(time=[0, 1, 2, *range(4, 16)]), tmp_path / "in/a.nc")
    data[T2M][15] += 1
    save_dataset(data.isel(time=slice(13, None)), tmp_path / "in/nested/b.nc")
    dataset, report = prepare_dataset(tmp_path, tmp_path / "in")
    assert len(dataset.times) == 29 and dataset.find_starts("train", 2, 1)[:2].tolist() == [1, 4]
    assert "| 2020-01-01 12:00 | 2020-01-02 00:00 | 1 |" in report and "Duplicates in time: 3" in report
    assert list_bad_frames(dataset) == [14] and "given twice, and the copies differ" in report
