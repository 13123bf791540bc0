"""The jobs that prepare data."""

import json
from pathlib import Path

import typer

jobs = typer.Typer()


@jobs.command("simulate")
def simulate_atmosphere(settings: str, out: Path) -> None:
    """Write a simulated atmosphere."""
    from otter.config.dataset import Simulation
    from otter.data.synthetic.atmosphere import write_simulation
    from otter.data.synthetic.speedy import write_speedy

    simulation = Simulation.model_validate_json(settings)
    (write_speedy if simulation.model == "speedy" else write_simulation)(simulation, out)


@jobs.command("index")
def index_data(source: str, selection: str, out: Path) -> None:
    """List and check the source's fields, and lay out an empty store for them."""
    from otter.config.dataset import Selection
    from otter.core.jobs import DataSource
    from otter.data.prepare.frames import index_source

    index_source(DataSource.model_validate_json(source), Selection.model_validate_json(selection), out)


@jobs.command("regrid")
def regrid_slice(source: str, index: Path, number: int, slices: int, out: Path, threads: int = 1) -> None:
    """Read, regrid and store one slice of time, continuing where an earlier attempt stopped."""
    from otter.core.jobs import DataSource
    from otter.data.prepare.frames import fill_slice

    fill_slice(DataSource.model_validate_json(source), index, number, slices, out, threads)


@jobs.command("join")
def join_data(index: Path, out: Path) -> None:
    """Check that every slice is complete, and merge their moments."""
    from otter.data.prepare.frames import join_slices

    join_slices(index, out)


@jobs.command("summarise")
def summarise_data(
    moments: Path, usage: str, dataset_path: Path, simulated: bool = False, threads: int = 1
) -> None:
    """Split the frames, and write their statistics, climatology and report."""
    from otter.config.dataset import SplitSettings
    from otter.data.prepare import summary

    summary.summarise_frames(
        moments, SplitSettings.model_validate_json(usage), dataset_path, simulated, threads
    )


@jobs.command()
def simulate_waves(dataset: str, settings: str, out: Path) -> None:
    """Write simulated acoustic scattering in The Well's format."""
    from otter.config.tasks import AcousticSimulation
    from otter.data.synthetic.acoustics import write_acoustics

    write_acoustics(dataset, AcousticSimulation.model_validate_json(settings), out)


@jobs.command()
def download_well(url: str, out: Path, attempts: int = 8) -> None:
    """Download one file of The Well, continuing where an earlier attempt stopped."""
    from otter.data.well.download import download_well_file

    download_well_file(url, out, attempts)


@jobs.command()
def index_well(directory: Path, logarithmic: str, dataset_path: Path) -> None:
    """Check the files of a data set in The Well's format, and write their list and statistics."""
    from otter.data.well.trajectories import index_trajectories

    index_trajectories(directory, json.loads(logarithmic), dataset_path)


@jobs.command()
def sample_well(file: Path, out: Path) -> None:
    """Cut a data set of three trajectories from one file in The Well's format."""
    from otter.data.well.sample import write_sample

    write_sample(file, out)


@jobs.command("deviation")
def write_deviation(dataset_path: Path, out: Path, threads: int = 1) -> None:
    """Write the standard deviation of the climatology, for the Brier score's thresholds."""
    from otter.data.weather import WeatherDataset

    WeatherDataset(dataset_path).write_deviation(out, threads)
