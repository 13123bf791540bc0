"""`otter regrid`."""

from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()


@commands.command("regrid")
def regrid_files(
    files: Annotated[
        list[str], typer.Argument(help="netCDF, GRIB or zarr: files, directories, globs or URLs.")
    ],
    out: Annotated[Path, typer.Option(help="The result: a name that ends in .nc or .zarr.")],
    grid: Annotated[str, typer.Option(help="Longitudes x latitudes, such as 64x32.")] = "240x121",
    variable: Annotated[list[str] | None, typer.Option(help="Only this variable. Repeatable.")] = None,
    level: Annotated[list[int] | None, typer.Option(help="Only this level, in hPa. Repeatable.")] = None,
    member: Annotated[int | None, typer.Option(help="The member to take from an ensemble.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")] = False,
) -> None:
    """Regrid global fields conservatively, and write them with WeatherBench 2's names and units."""
    from otter.data.prepare.export import export_regridded

    export_regridded(files, out, grid, variable, level, member, overwrite)
