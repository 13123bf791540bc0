"""`otter forecast`, and the plots of `otter plot`."""

from pathlib import Path
from typing import Annotated

import typer

from otter.cli.options import ListOptionCommand
from otter.runtime.process import pause_garbage_collection

commands = typer.Typer()
plots = typer.Typer(help="Plots of a forecast.", no_args_is_help=True, rich_markup_mode=None)
commands.add_typer(plots, name="plot")

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Forecast = Annotated[str, typer.Argument(help="netCDF, GRIB or zarr: any forecast that `otter score` takes.")]
ImagePath = Annotated[Path, typer.Option(help="A name that ends in .png, .pdf or .svg.")]
Variable = Annotated[str | None, typer.Option(help="Such as t2m or geopotential. Default: a common one.")]
Level = Annotated[int | None, typer.Option(help="In hPa. Default: the nearest to 500.")]
Member = Annotated[int | None, typer.Option(help="Show this member, and not the mean and spread.")]
Coasts = Annotated[str | None, typer.Option(help="A file with a land-sea mask. Default: the model's mask.")]


@commands.command(cls=ListOptionCommand)
def forecast(
    model: Annotated[
        list[str],
        typer.Option(
            metavar="RUN...", help="A run's directory, a weights file or hf://org/name. Several are pooled."
        ),
    ],
    inputs: Annotated[
        list[str],
        typer.Option(
            "--input",
            metavar="FILE...",
            help="netCDF, GRIB or zarr: paths, globs or URLs. Or ecmwf-open-data, or weatherbench2.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The forecast: a name that ends in .nc or .zarr.")],
    lead: Annotated[str, typer.Option(help="Such as 10d or 36h.")] = "10d",
    members: Annotated[int | None, typer.Option(help="Total count. Default: one per run.")] = None,
    seed: Annotated[int, typer.Option(help="The random seed of the members.")] = 0,
    start: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TIME...",
            help="Such as 2026-01-31T18:00, in UTC, or 2020-01-01..2020-01-31/12h. "
            "Default: the latest possible.",
        ),
    ] = None,
    variable: Annotated[list[str] | None, typer.Option(metavar="NAME...", help="Variables to write.")] = None,
    level: Annotated[list[str] | None, typer.Option(metavar="HPA...", help="Levels to write.")] = None,
    overwrite: Overwrite = False,
    member: Annotated[int | None, typer.Option(help="The member to read from an ensemble input.")] = None,
    mirror: Annotated[str, typer.Option(help="Open data server: ecmwf, aws, google or a URL.")] = "ecmwf",
    cache: Annotated[
        Path | None, typer.Option(help="The open data cache. Default: in the user cache directory.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, cuda:N or mps. Default: a GPU if any.")
    ] = None,
    fused_kernels: Annotated[bool | None, typer.Option(help="Default: from otter.yaml, else on.")] = None,
    code: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE...", help="The Python file of a custom network. It is executed."),
    ] = None,
) -> None:
    """Forecast from input files, or from ECMWF's latest analysis."""
    with pause_garbage_collection():
        from otter.core.run_directory import WEIGHTS_FILE
        from otter.runtime.allocator import use_single_arena
        from otter.weights.tensor_checksums import prefetch_checksums

        use_single_arena()
        for path in map(Path, model):
            prefetch_checksums(path / WEIGHTS_FILE if path.is_dir() else path)

        from otter.data.io.catalogue import format_time
        from otter.inference.forecast import forecast
        from otter.inference.model import Model
        from otter.inference.request import parse_start_times

    start_times = parse_start_times(start) if start else None  # before the weights are read
    opened_model = Model.open(model, device, fused_kernels, code)
    opened_model.share_file_memory()
    result = forecast(
        opened_model,
        inputs,
        lead,
        members=members,
        seed=seed,
        start=start_times,
        variables=variable,
        levels=level,
        out=out,
        overwrite=overwrite,
        member=member,
        mirror=mirror,
        cache=cache,
    )
    times = result["valid_time"].values[-1]
    starts = f"Starts: {result.sizes['time']}. " * (result.sizes["time"] > 1)
    print(
        f"Wrote {out}: from {format_time(result['time'].values[0])} to {format_time(times[-1])} UTC. {starts}"
        f"Steps: {len(times)}, variables: {len(result)}, members: {result.sizes.get('realization', 1)}."
    )


@plots.command("map")
def plot_map(
    forecast: Forecast,
    out: ImagePath,
    variable: Variable = None,
    level: Level = None,
    lead: Annotated[str | None, typer.Option(help="Such as 3d. Default: the last.")] = None,
    member: Member = None,
    coasts: Coasts = None,
    overwrite: Overwrite = False,
) -> None:
    """Plot one field at one lead; for an ensemble, its mean and spread."""
    from otter.reporting.forecast_plots import plot_map

    plot_map(forecast, variable, level, lead, member=member, coasts=coasts, out=out, overwrite=overwrite)
    print(f"Wrote {out}")


@plots.command()
def animation(
    forecast: Forecast,
    out: Annotated[Path, typer.Option(help="A name that ends in .gif.")],
    variable: Variable = None,
    level: Level = None,
    member: Member = None,
    coasts: Coasts = None,
    overwrite: Overwrite = False,
) -> None:
    """Animate the map of one field over all leads."""
    from otter.reporting.forecast_plots import animate

    animate(forecast, variable, level, member=member, coasts=coasts, out=out, overwrite=overwrite)
    print(f"Wrote {out}")


@plots.command()
def plume(
    forecast: Forecast,
    latitude: Annotated[float, typer.Option("--latitude", "--lat", help="Degrees north.")],
    longitude: Annotated[float, typer.Option("--longitude", "--lon", help="Degrees east.")],
    out: ImagePath,
    variable: Variable = None,
    level: Level = None,
    overwrite: Overwrite = False,
) -> None:
    """Plot every member against time, at the grid point nearest to --lat and --lon."""
    from otter.reporting.forecast_plots import plot_plume

    plot_plume(forecast, latitude, longitude, variable, level, out=out, overwrite=overwrite)
    print(f"Wrote {out}")
