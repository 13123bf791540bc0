"""`otter bench`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

commands = typer.Typer()


@commands.command()
def bench(
    cases: Annotated[list[str] | None, typer.Argument(metavar="[CASE]...", show_default=False)] = None,
    preset: Annotated[str | None, typer.Option(help="Default: paper on a GPU, demo on a CPU.")] = None,
    ablation: Annotated[str | None, typer.Option(help="Apply this ablation's changes.")] = None,
    width: Annotated[int | None, typer.Option(min=1, help="Override the preset's width.")] = None,
    precision: Literal["bf16", "fp8", "int8", "float32"] = "bf16",
    repeats: Annotated[int | None, typer.Option(min=1, help="Default: 12 steps or 3 forecasts.")] = None,
    plain: Annotated[bool, typer.Option(help="Also time eager torch.")] = True,
    memory_gib: Annotated[float | None, typer.Option(min=1, help="The GPU memory limit.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write one record for each case.")] = None,
) -> None:
    """Time the fused kernels and eager torch on simulated data.

    The default cases are pretrain, rft, forecast, pretrain_xl and crps. The others are crps_rft,
    crps_rft_xl, pretrain_acoustics, regrid, files, loader, loader_acoustics, score, command, command_xl,
    import_xl, import_quarter_degree, startup, first_step, exchange and compiled.
    """
    import json

    from otter.bench.cases import DEFAULT_CASES, Options, check_case_names, format_record, run_case
    from otter.kernels.device import limit_memory, select_default_device
    from otter.kernels.engine import check_precision
    from otter.runtime.files import write_atomically

    names, device = cases or list(DEFAULT_CASES), select_default_device()
    check_case_names(names)
    check_precision(precision, device)
    if memory_gib:
        limit_memory(device, int(memory_gib * 2**30))
    options = Options(
        preset or ("paper" if device.type == "cuda" else "demo"), ablation, precision, repeats, plain, width
    )
    records = []
    for name in names:
        records.append(run_case(name, options, device))
        print(format_record(records[-1]), flush=True)
        if json_file:
            with write_atomically(json_file) as temporary_path:
                temporary_path.write_text(json.dumps(records, indent=1) + "\n")
