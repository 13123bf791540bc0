"""`otter run` and `otter init`: the packaged workflow, in whichever directory the user is."""

import os
import re
import sys
import sysconfig
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

commands = typer.Typer()

CONFIG_TEMPLATE = """\
# This directory's changes to whichever preset is used. `otter run -n` shows what they would rebuild.
# Remove the '# ' before a setting and before its section's name, and edit the value.
# Any key of the complete config may go here: {complete}

# preset: small                 # demo, gcm, local, small or paper. Default: the one last run here, else demo
# data: era5/*.nc               # your own files, for the preset `local`
# plus: true                    # also train and show this project's cheaper recipe

# model: {{width: 128, depths: [1, 2, 1], heads: 4}}
# training: {{length: 2000 steps, batch: 8, learning_rate: 2.0e-3}}
# machine: {{gpus: 1, threads: 8}}

# For `otter run --profile slurm`. Snakemake's own options are in slurm/config.yaml.
{cluster}"""


class _VerbatimCommand(TyperCommand):
    """Snakemake's arguments reach it as they were typed, `--` included."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        super().parse_args(ctx, args if args == ["--help"] else [])
        ctx.args = args
        return args


def _find_profile(name: str, workflow: Path) -> str:
    """Return the working directory's profile `name`, else the packaged one, else `name` itself."""
    candidates = (Path(name), Path("profiles", name), workflow / "profiles" / name)
    return next((str(path) for path in candidates if any(path.glob("*.yaml"))), name)


def build_snakemake_arguments(arguments: list[str]) -> list[str]:
    """Return `arguments` with the packaged Snakefile and profiles."""
    from otter.config.command_line import list_config_files
    from otter.config.load import read_yaml
    from otter.runtime.installation import WORKFLOW_DIRECTORY

    for file in list_config_files(
        arguments
    ):  # Snakemake reads them first, and prints a traceback for an error
        read_yaml(Path(file))
    words = [part for word in arguments for part in re.split("(?<=^--profile)=", word)]
    words = [
        _find_profile(word, WORKFLOW_DIRECTORY) if last == "--profile" else word
        for last, word in zip(["", *words], words)
    ]
    return ["--snakefile", str(WORKFLOW_DIRECTORY / "Snakefile"), *words]


@commands.command("run", cls=_VerbatimCommand, options_metavar="[SNAKEMAKE ARGUMENTS]...")
def run_workflow(context: typer.Context) -> None:
    """Run the workflow in the current directory.

    For example `otter run figures/pareto.pdf`, `otter run all --config preset=small` or
    `otter run --profile slurm all`. `otter run -h` lists Snakemake's arguments.
    """
    # Snakemake looks for its helpers, such as a conda environment's solver, on PATH.
    path = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    command = [sys.executable, "-m", "snakemake", *build_snakemake_arguments(context.args)]
    os.execve(sys.executable, command, os.environ | {"PATH": path})


@commands.command("init")
def write_templates(
    directory: Annotated[Path, typer.Argument(help="Made if need be.")] = Path(),
    examples: Annotated[bool, typer.Option("--examples", help="Also a network, a loss and a sweep.")] = False,
) -> None:
    """Write an editable config and SLURM profile. Files that exist are kept."""
    from otter.runtime.files import write_atomically
    from otter.runtime.installation import WORKFLOW_DIRECTORY

    complete = WORKFLOW_DIRECTORY / "config" / "paper.yaml"
    (cluster,) = re.findall(r"^cluster:.*\n(?: .*\n)*", complete.read_text(), re.MULTILINE)
    files = {
        directory / "otter.yaml": CONFIG_TEMPLATE.format(complete=complete, cluster=indent(cluster, "# ")),
        directory / "slurm" / "config.yaml": (
            WORKFLOW_DIRECTORY / "profiles" / "slurm" / "config.yaml"
        ).read_text(),
    }
    for example in sorted(WORKFLOW_DIRECTORY.glob("examples/*.*")) if examples else ():
        files[directory / "examples" / example.name] = example.read_text()
    for path, text in files.items():
        if os.path.lexists(path):
            print(f"Kept {path}, which exists.")
            continue
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text)
        print(f"Wrote {path}")
