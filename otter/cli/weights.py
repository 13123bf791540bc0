"""`otter import`, and the workflow's job of that name."""

from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()
jobs = typer.Typer()


@commands.command("import")
def import_weights(
    source: Annotated[str, typer.Argument(help="A directory, a weights file, or hf://org/name[@revision].")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="A new directory for the run.")],
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="ERA5. Overrides the store in its config.")
    ] = None,
    statistics: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="The authors' two files. Skips the download.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if any.")] = None,
) -> None:
    """Make a run of a model in the authors' layout, and check it against its reference forecast."""
    from otter.inference.importing import format_origin, import_model
    from otter.kernels.device import select_device

    print(format_origin(import_model(source, out, data, statistics, select_device(device))))
    print(f"Wrote {out}")


@jobs.command("import")
def import_row(job: str, threads: int = 1) -> None:
    """Import the weights of a row into its directory."""
    import torch

    from otter.core.jobs import ImportJob
    from otter.inference.importing import run_import

    torch.set_num_threads(threads)
    run_import(ImportJob.model_validate_json(job))
