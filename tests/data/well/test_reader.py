import shutil

import h5py
import netCDF4
import numpy as np
import pytest
import torch

from otter.config.tasks import SPLIT_DIRECTORIES
from otter.data.loader import iterate_batches
from otter.data.opening import open_dataset
from otter.data.well.file import WellFile
from otter.data.well.trajectories import index_trajectories
from otter.model.forecaster import Forecaster
from otter.runtime.errors import OtterError
from tests import tiny


def read_all_windows(dataset, split, leads=1):
    starts = dataset.find_starts(split, 4, leads).tolist()
    return next(iterate_batches(dataset, [(starts, leads)], 4, torch.device("cpu")))


@pytest.fixture
def dataset_copy(acoustics, tmp_path):
    return shutil.copytree(acoustics, tmp_path / acoustics.name)


def index_dataset(directory):
    dataset_path = directory.parent / "store" / "index" / "trajectories.json"
    try:
        index_trajectories(directory, ["density"], dataset_path)
    except OtterError:
        assert not dataset_path.exists()
        raise
    return dataset_path


def get_split_file(directory, split):
    return next((directory / "data" / split).iterdir())


@pytest.mark.parametrize(("split", "leads"), [("train", 1), ("validation", 3), ("test", 1)])
@pytest.mark.slow
def test_windows_equal_reference_loader(the_well, acoustics, indexed, split, leads):
    from the_well.data import WellDataset

    reference = WellDataset(
        well_base_path=str(acoustics.parent),
        well_dataset_name=acoustics.name,
        well_split_name=SPLIT_DIRECTORIES[split],
        n_steps_input=4,
        n_steps_output=leads,
    )
    dataset = open_dataset(indexed)
    batch = read_all_windows(dataset, split, leads)
    samples = torch.utils.data.default_collate([reference[n] for n in range(len(reference))])
    assert torch.equal(batch.history, samples["input_fields"].movedim(-1, 2))
    assert torch.equal(batch.target, samples["output_fields"].movedim(-1, 2))
    density, speed = samples["constant_fields"].unbind(-1)
    torch.testing.assert_close(batch.static, torch.stack([density.log(), speed], 1))
    assert [c.name for c in dataset.task.channels] == [*reference.field_names[0], *reference.field_names[1]]
    assert samples["boundary_conditions"][0].tolist() == [[0, 1], [0, 1]]  # wall, then open, on each axis


def test_published_sample_file_opens(shared):
    path = shared / "data/well/dummy.hdf5"
    file = WellFile(path)
    assert (file.trajectory_count, file.frame_count, file.shape) == (2, 10, (32, 32))
    assert (file.channels, file.statics) == (("field_x", "field_y"), ("constant_field",))
    assert np.array_equal(file.read(1, 3, 2)[:, 1], file.file["t1_fields/field"][1, 3:5, ..., 1])
    assert np.array_equal(file.read_static(1)[0], file.file["t0_fields/constant_field"][1])


def test_windows_stay_inside_a_trajectory(indexed):
    dataset = open_dataset(indexed)
    assert dataset.find_starts("train", 4, 2).tolist() == [36 * n + t for n in range(3) for t in range(3, 34)]
    with pytest.raises(IndexError):
        dataset.read(35, 2)
    with pytest.raises(OtterError, match="No test trajectory is long enough for 4 input frames and 33 steps"):
        dataset.find_starts("test", 4, 33)


def test_training_statistics_apply_to_every_split(dataset_copy):
    shutil.copy(get_split_file(dataset_copy, "train"), get_split_file(dataset_copy, "test"))
    dataset = open_dataset(index_dataset(dataset_copy))
    with h5py.File(get_split_file(dataset_copy, "train"), locking=False) as file:
        pressure, density = (file[f"t0_fields/{name}"][:].astype(float) for name in ("pressure", "density"))
    statistics = dataset.statistics
    assert [
        statistics.mean[0],
        statistics.std[0],
        statistics.increment_std[0],
        statistics.static_std[0],
    ] == pytest.approx(
        [pressure.mean(), pressure.std(), np.diff(pressure, axis=1).std(), np.log(density).std()]
    )
    # The same trajectories at other frame indices: with no calendar, the forecasts are the same too.
    forecaster = Forecaster(tiny.create_settings().model, dataset.task, statistics)
    train_forecast, test_forecast = (
        next(forecaster.rollout(read_all_windows(dataset, s), 1)) for s in ("train", "test")
    )
    assert torch.equal(train_forecast, test_forecast)
    assert (dataset.task.area_weights == 1).all() and dataset.simulated


@pytest.mark.parametrize("shape", [(3, 16), (3, 16, 1)])
def test_field_may_be_constant_along_an_axis(dataset_copy, shape):
    values = np.arange(48.0).reshape(shape)
    with h5py.File(get_split_file(dataset_copy, "train"), "r+") as file:
        del file["t0_fields/density"]
        file["t0_fields/density"] = values
        file["t0_fields/density"].attrs.update(sample_varying=1, time_varying=0, dim_varying=[True, False])
    assert (np.arange(32, 48) == WellFile(get_split_file(dataset_copy, "train")).read_static(2)[0].T).all()


def modify_file(path, name, key, value):
    with h5py.File(path, "r+") as file:
        if isinstance(key, str):
            file[name].attrs[key] = value
        else:
            file[name][key] = value


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated or corrupt"),
        (lambda path: path.write_bytes(b""), "is truncated or corrupt, at 0 bytes"),
        (lambda path: path.write_text("\n<html><h1>503</h1></html>"), "is a web page"),
        (lambda path: path.write_text("Service Unavailable"), "is not an HDF5 file"),
        (lambda path: netCDF4.Dataset(path, "w").close(), "is not in The Well's format"),
        (lambda path: modify_file(path, "/", "n_trajectories", 5), "pressure has the shape"),
        (
            lambda path: modify_file(path, "t0_fields", "field_names", ["pressure", "density"]),
            "has the statics",
        ),
        (
            lambda path: modify_file(path, "t1_fields/velocity", (1, 35, 0, 0, 1), np.nan),
            "velocity_y is not fi",
        ),
        (lambda path: modify_file(path, "t0_fields/density", (2, 0, 0), 0), "density is not positive"),
    ],
)
def test_invalid_file_is_named_and_nothing_is_written(dataset_copy, corrupt_file, message):
    corrupt_file(get_split_file(dataset_copy, "test"))
    with pytest.raises(OtterError, match=f"chunk_2.hdf5.* {message}"):
        index_dataset(dataset_copy)


def test_file_deleted_after_indexing_is_named(dataset_copy):
    dataset_path = index_dataset(dataset_copy)
    get_split_file(dataset_copy, "valid").unlink()
    with pytest.raises(OtterError, match=r"chunk_1\.hdf5 is missing"):
        open_dataset(dataset_path)


def test_netcdf_works_beside_open_hdf5_files(indexed, tmp_path):
    """The two packages each bundle a build of the HDF5 library."""
    dataset = open_dataset(indexed)
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 16)
        file.createVariable("p", "f4", "x", compression="zlib")[:] = dataset.read(20, 1)[0, 0, 8]
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert np.array_equal(file["p"][:], dataset.read(20, 1)[0, 0, 8])


@pytest.mark.parametrize("split", ["train", "test"])
def test_diverged_trajectory_is_skipped_with_warning(dataset_copy, indexed, caplog, split):
    with h5py.File(get_split_file(dataset_copy, split), "r+") as file:
        pressure = file["t0_fields/pressure"][:]
        file["t0_fields/pressure"][1, 30:] = 1e9 * pressure[1, 30:]
    dataset, original = open_dataset(index_dataset(dataset_copy)), open_dataset(indexed)
    assert (
        f"trajectory 1 of {get_split_file(dataset_copy, split)}, which has diverged: pressure" in caplog.text
    )
    assert [n for (_, n), name in zip(dataset.trajectories, dataset.splits) if name == split] == [0, 2]
    expected = pressure[[0, 2]].std(dtype=float) if split == "train" else original.statistics.std[0]
    assert dataset.statistics.std[0] == pytest.approx(expected)
