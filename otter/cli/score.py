"""`otter score`."""

from pathlib import Path
from typing import Annotated

import typer

from otter.cli.options import ListOptionCommand
from otter.runtime.process import pause_garbage_collection

commands = typer.Typer()


@commands.command("score", cls=ListOptionCommand)
def score_files(
    forecast: Annotated[
        list[str],
        typer.Option(metavar="FILE...", help="netCDF, GRIB or zarr: files, directories, globs or URLs."),
    ],
    truth: Annotated[list[str], typer.Option(metavar="FILE...", help="Analyses, likewise.")],
    out: Annotated[Path, typer.Option(help="The CSV file of metrics to write.")],
    climatology: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE...", help="By dayofyear and hour. Adds the ACC, and with x_std the Brier score."
        ),
    ] = None,
    grid: Annotated[str | None, typer.Option(help="Regrid everything to this grid, such as 240x121.")] = None,
    start: Annotated[
        str | None, typer.Option(help="Score this start alone. It also dates a forecast that has none.")
    ] = None,
    ranks: Annotated[Path | None, typer.Option(help="Also write rank histograms to this CSV file.")] = None,
    spectra: Annotated[Path | None, typer.Option(help="Also write zonal spectra to this CSV file.")] = None,
    member: Annotated[int | None, typer.Option(help="Score the member with this number alone.")] = None,
    truth_member: Annotated[
        int | None, typer.Option(help="The one to take from an ensemble in the truth.")
    ] = None,
    skip_missing: Annotated[
        bool, typer.Option("--skip-missing", help="Leave out bad fields, and starts with no truth.")
    ] = False,
    region: Annotated[
        list[str] | None,
        typer.Option(metavar="REGION...", help="More regions: europe, or NAME=SOUTH:NORTH[,WEST:EAST]."),
    ] = None,
    brier_quantiles: Annotated[
        list[float] | None, typer.Option(metavar="Q...", help="Default: 0.01 0.1 0.9 0.99.")
    ] = None,
) -> None:
    """Score anyone's stored forecast by WeatherBench 2's protocol."""
    with pause_garbage_collection():
        from otter.evaluation.command import score

    table = score(
        forecast,
        truth,
        climatology or None,
        out=out,
        ranks=ranks,
        spectra=spectra,
        grid=grid,
        start=start,
        member=member,
        truth_member=truth_member,
        skip_missing=skip_missing,
        regions=region or (),
        brier_quantiles=brier_quantiles or None,
    )
    counts = ", ".join(f"{name}: {count}" for name, count in table.attrs.items())
    print(f"Wrote {out}. {counts.capitalize()}.")
