"""The demo preset's simulated dataset, prepared in-process."""

import shutil
from pathlib import Path

from otter.config.dataset import Selection, SplitSettings
from otter.config.load import load_config
from otter.core.jobs import DataSource
from otter.data.prepare.frames import fill_slice, index_source, join_slices
from otter.data.prepare.summary import summarise_frames
from otter.data.synthetic.atmosphere import write_simulation


def prepare_simulated_dataset(directory: Path, frames: int = 120) -> Path:
    """Run the jobs of the demo preset's `data` target in `directory`, and return the path of dataset.json."""
    settings = load_config("demo", {"dataset": {"simulation": {"frames": frames}}}).dataset
    assert settings.simulation
    simulation_path, dataset_path = directory / "atmosphere.zarr", directory / "data" / "dataset.json"
    index_path, moments_path = directory / "frames" / "index.npz", directory / "frames" / "moments.npz"
    source = DataSource(location=str(simulation_path), attempts=settings.read_attempts)
    write_simulation(settings.simulation, simulation_path)
    index_source(source, settings.extract_section(Selection), index_path)
    fill_slice(source, index_path, 1, 1, index_path.with_name("slice.json"), 1)
    join_slices(index_path, moments_path)
    summarise_frames(moments_path, settings.extract_section(SplitSettings), dataset_path, True, 1)
    shutil.rmtree(simulation_path)
    return dataset_path
