"""Every YAML example and every command in README.md and docs/ is tried, or listed in UNCHECKED.

YAML is planned. Snakemake's commands are planned or dry runs. Otter's are parsed, and run if their
inputs exist.
"""

import argparse
import gc
import json
import os
import re
import shutil
import socket
import sys
from collections import defaultdict
from functools import reduce
from pathlib import Path

import pytest
import typer.main
import xarray as xr
import yaml
from snakemake.cli import args_to_api, get_argument_parser, parse_args, parse_config
from snakemake.executors import dryrun

from otter.bench.cases import check_case_names
from otter.cli import app
from otter.cli.run import build_snakemake_arguments
from otter.config.load import PRESETS, load_config, merge_layers, read_yaml
from otter.config.schema import Config
from otter.config.sweeps import nest_value
from otter.data.io.files import is_url
from otter.experiment.specs import find_variant
from otter.pipeline.invocation import VARIANT_TARGETS, Invocation, open_plan
from otter.pipeline.preflight import check_planned_windows
from otter.runtime.errors import OtterError
from tests.commands import ROOT, run_command
from tests.docs.manual import EXAMPLES, parse_examples
from tests.inference.models import write_model

# The prefix of each example that cannot be run, and the reason.
UNCHECKED = {
    "pip install": "needs the network; tests/workflow/test_package.py installs the package",
    "source .venv/bin/activate": "changes the shell; `make demo` makes that file",
    "tar xf ": "needs finished results; tests/workflow/test_reruns.py unpacks both bundles",
    "cd otter-": "enters an unpacked bundle",
    "sbatch --test-only": "names what otter asks SLURM; tests/workflow/test_slurm.py covers it",
    "tail -f ": "never ends, and has placeholders",
    "tensorboard --logdir": "is a server, and has a placeholder",
    "weights: {source: ...": "has placeholders",
    "trajectories: [train, valid, test]": "has placeholders",
}
OTHER_LANGUAGES = {"", "python", "text", "json", "csv"}
# Where a fragment such as `window: null` may belong.
SECTIONS = (
    *("model", "training", "machine", "dataset", "cluster", "scoring", "report", "scoring.regions"),
    *("runs.mine", "ablations.gelu", "tasks.acoustics", "forecasts.mine"),
)
SECTION_DEFAULTS = {"forecasts.mine": {"forecasts": {"mine": {"path": "mine.nc"}}}}
WORKFLOW_COMMANDS = ("run", "plan", "status", "clean", "keep")  # they take Snakemake's arguments
OFFLINE_COMMANDS = ("forecast", "plot", "score", "regrid", "init", "job")
INPUT_OPTIONS = ("model", "input", "inputs", "forecast", "truth", "file", "files", "code")

CLI = typer.main.get_command(app)
CHECKED = [item for item in EXAMPLES if not item.text.startswith(tuple(UNCHECKED))]
CONFIGS = [item for item in CHECKED if item.language == "yaml"]
COMMANDS = defaultdict(list)
for item in (item for item in CHECKED if item.language == "sh"):
    COMMANDS[item.words[0]].append(item)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Planning allocates many objects, and each full garbage collection would traverse all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    def reject_connection(*_):
        pytest.fail("The example opened a network connection.")

    monkeypatch.setattr(socket.socket, "connect", reject_connection)
    monkeypatch.setattr(
        "otter.runtime.source.write_lock", lambda *_: pytest.fail("It would edit stages.json.")
    )
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("examples", "experiments"):
        shutil.copytree(ROOT / name, tmp_path / name)


def test_the_parser_finds_each_kind_of_example():
    text = (
        "# A\nRun `otter plan\nall` with `xl: false`, not `base`.\n\n"
        "1. Then:\n   ```sh\n   cd a && otter run x/{a,b} \\\n     -n  # `make it`\n   ```\n"
        "# B\n```yaml\n# no heading\nseeds: 2\n```\n"
    )
    matches = list(parse_examples("page", text))
    assert [(item.line, item.language) for item in matches] == [
        (2, "sh"),
        (3, "yaml"),
        (6, "sh"),
        (6, "sh"),
        (11, "yaml"),
    ]
    assert [matches[0].words, matches[3].words] == [
        ["otter", "plan", "all"],
        ["otter", "run", "x/a", "x/b", "-n"],
    ]
    assert matches[4].text == "# no heading\nseeds: 2\n" and matches[2].introduction == "1. Then:"


def test_every_skipped_example_has_a_reason():
    known = {"otter", "snakemake", "make", "pytest"}
    unknown = [item for program in COMMANDS.keys() - known for item in COMMANDS[program]]
    unknown += [item for item in EXAMPLES if item.language not in {"sh", "yaml", *OTHER_LANGUAGES}]
    assert not [f"{item}: {item.text}" for each in unknown], "Check these, or list them in UNCHECKED"
    assert not [start for start in UNCHECKED if not any(item.text.startswith(start) for item in EXAMPLES)]


def create_placeholder(path, files=("",)):
    """Create `files` under `path`, made relative, and return it. Planning reads only their digests."""
    if is_url(path):
        return path
    path = path.lstrip("/~")
    for name in files:
        file = Path(re.sub(r"[*?]", "a", path), name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(file))
    return path


def create_input_files(settings):
    settings = json.loads(json.dumps(settings))
    splits = [f"data/{split}/a.hdf5" for split in ("train", "valid", "test")]
    entries = [(settings, "data", [""])]
    entries += [(task, "source", splits) for task in settings.get("tasks", {}).values()]
    entries += [(row, "path", [""]) for row in settings.get("forecasts", {}).values()]
    for entry, name, files in entries:
        if entry and entry.get(name):
            entry[name] = create_placeholder(entry[name], files)
    return settings


def read_settings(example):
    for file, name in re.findall(r"(?<![\w/])(\w+\.py):(\w+)", example.text):  # custom code
        Path(file).write_text(f"{name} = ...")
    Path("example.yaml").write_text(example.text)
    return merge_layers(*(nest_value(name, value) for name, value in read_yaml(Path("example.yaml")).items()))


def resolve_settings(settings, preset):
    defaults = {"preset": preset} | ({"data": "era5.nc"} if preset == "local" else {})
    plan = open_plan(Invocation(create_input_files(defaults | settings)))
    assert plan.draw_jobs
    return plan.experiment


def list_row_names(settings):
    sections = ("runs", "ablations", "ensembles", "forecasts", "tasks")
    return {name for section in sections for name, row in settings.get(section, {}).items() if row}


@pytest.mark.parametrize("example", {item.text: item for item in CONFIGS}.values(), ids=str)
def test_yaml_is_planned(example):
    """A block in each preset that its introduction names. Anything else in the demo."""
    settings = read_settings(example)
    if not settings.keys() <= Config.model_fields.keys() and example.inline:
        errors = []
        for section in SECTIONS:
            try:
                resolve_settings(
                    merge_layers(SECTION_DEFAULTS.get(section, {}), nest_value(section, settings)), "demo"
                )
                return
            except OtterError as error:
                errors.append(str(error))
        pytest.fail("\n".join([f"`{example.text}` is valid in no section:", *errors]))
    named = [name for name in PRESETS if f"`{name}`" in example.introduction and not example.inline]
    for preset in named or ["demo"]:
        assert not list_row_names(settings) & resolve_settings(settings, preset).skip_reasons.keys()


def get_snakemake_arguments(example):
    """Return None if the command does not take Snakemake's arguments."""
    program, *words = example.words
    if program == "otter" and words[0] in WORKFLOW_COMMANDS:
        words = parse_command(words).args
    return words if program == "snakemake" or example.words[1] in WORKFLOW_COMMANDS else None


def parse_command(words):
    """Return the context of otter's subcommand, without running it."""
    command, context = CLI, None
    while hasattr(command, "commands"):
        context = command.make_context("otter", list(words), context)
        _, command, words = command.resolve_command(context, list(words))
    return command.make_context(command.name, words, context)


def group_dry_runs():
    """Commands that differ only in their targets are one run. Its otter.yaml is the page's examples that
    define a name which the command uses, and the preset that a target's path names."""
    groups, preset_rows = defaultdict(list), list_row_names(load_config("paper").to_dict())
    parser = get_argument_parser()
    for example in (*COMMANDS["snakemake"], *COMMANDS["otter"]):
        if (words := get_snakemake_arguments(example)) is None:
            continue
        parsed, unknown = argparse.ArgumentParser.parse_known_args(parser, words)  # without profiles
        assert not unknown, f"{example}: Snakemake rejects {unknown}"
        config = [word.replace("=NAME", "=demo") for word in parsed.config or ()]
        options = ["--profile", words[words.index("--profile") + 1]] if "--profile" in words else []
        options += ["--configfile", *map(str, parsed.configfile)] if parsed.configfile else []
        options += ["--config", *config] if config else []
        variants = [target for target in parsed.targets if find_variant(target) in VARIANT_TARGETS]
        blocks = [item for item in CONFIGS if item.page == example.page and not item.inline]
        defined = [(item, list_row_names(yaml.safe_load(item.text)) - preset_rows) for item in blocks]
        used = [item for item, names in defined if any(name in " ".join(parsed.targets) for name in names)]
        presets = re.findall(r"results/(\w+)/", " ".join(parsed.targets))
        presets = [name for name in presets if name != "demo"]
        groups[(*variants, *options), tuple(used), tuple(presets[:1])].append((example, parsed.targets))
    return [pytest.param(*group, commands, id=str(commands[0][0])) for group, commands in groups.items()]


def are_targets_planned(parsed):
    """Return True if the plan alone shows that each target exists. Any other target needs a dry run."""
    if not VARIANT_TARGETS.keys().isdisjoint(map(find_variant, parsed.targets)):
        return False
    plan = open_plan(Invocation(parse_config(parsed.config), parsed.configfile or ()))
    for run in plan.experiment.runs.values():
        check_planned_windows(plan, run)
    known = {"all", "data", *map(str, plan.public.originals)}
    return {*parsed.targets} <= known | {f"ablation_{name}" for name in plan.experiment.comparisons}


@pytest.mark.slow
@pytest.mark.parametrize(("options", "blocks", "presets", "commands"), group_dry_runs())
def test_snakemake_plans_the_command(options, blocks, presets, commands, monkeypatch, capfd):
    settings = reduce(merge_layers, map(read_settings, blocks), {"preset": presets[0]} if presets else {})
    Path("otter.yaml").write_text(yaml.safe_dump(create_input_files(settings)))
    targets = {target for _, item in commands for target in item or ["all"]} - {*options}
    options = [
        f"data={create_placeholder(word[5:])}" if word.startswith("data=") else word for word in options
    ]
    arguments = build_snakemake_arguments(["-n", "--quiet", "rules", "--nocolor", *sorted(targets), *options])
    parser, parsed = parse_args(arguments)
    if "--profile" not in options and are_targets_planned(parsed):
        return
    monkeypatch.setattr(sys, "argv", ["snakemake", *arguments])
    monkeypatch.setattr(os, "_exit", sys.exit)
    monkeypatch.setattr(sys, "path", [*sys.path])
    # Formatting a job evaluates its resources and its command. One job of each rule suffices.
    print_job, first_jobs = dryrun.Executor.printjob, {}
    monkeypatch.setattr(
        dryrun.Executor,
        "printjob",
        lambda executor, job: first_jobs.setdefault(job.name, job) is job and print_job(executor, job),
    )
    passed, output = args_to_api(parsed, parser), "".join(capfd.readouterr())
    assert passed and "Job stats" in output, "\n".join([*(f"{e}: {e.text}" for e, _ in commands), output])


@pytest.mark.parametrize("example", {item.text: item for item in COMMANDS["otter"]}.values(), ids=str)
def test_otter_parses_the_command(example):
    """A mention within a sentence may leave out required options and values."""
    words, command = example.words[1:], CLI
    while hasattr(command, "commands") and words:
        command = command.commands[words.pop(0)]
    if example.words[1] == "bench":
        options = parse_command(example.words[1:]).params
        check_case_names(options["cases"] or [])
        assert options["ablation"] in (None, *load_config(options["preset"] or "paper").ablations)
    elif example.inline and example.words[1] not in WORKFLOW_COMMANDS:
        known = {name for option in command.params for name in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known
    else:
        parse_command(example.words[1:])


@pytest.mark.slow
def test_offline_commands_run_in_the_order_of_the_manual(monkeypatch):
    """They read models with random weights, and simulated files with the names that the manual uses."""
    for name in ("forecast_plots.ANIMATION_DPI", "figures.layout.DPI", "figures.style.DPI"):
        monkeypatch.setattr(f"otter.reporting.{name}", 30)
    CLI(["job", "simulate", '{"frames": 40}', "raw.zarr"], standalone_mode=False)
    data = xr.open_zarr("raw.zarr").drop_encoding()
    for name, frames in {"era5.nc": 24, "era5/a.nc": 40, "archive/a.nc": 2}.items():
        Path(name).parent.mkdir(exist_ok=True)
        data.isel(time=slice(frames)).to_netcdf(name)
    channels = (("geopotential", 500), ("2m_temperature", None), ("mean_sea_level_pressure", None))
    for run in ("local/runs/base", "demo/runs/base", "demo/runs/crps"):
        write_model(Path("results", run), crps=run.endswith("crps"), grid="48x24", channels=channels)
    executed = set()
    blocks = (item for item in COMMANDS["otter"] if not item.inline and item.words[1] in OFFLINE_COMMANDS)
    for example in {item.text: item for item in blocks}.values():
        if example.words[1:3] == ["job", "lock-source"]:  # it would edit the checkout
            continue
        options = parse_command(example.words[1:]).params
        values = [options[name] for name in INPUT_OPTIONS if options.get(name)]
        inputs = [
            str(item) for value in values for item in (value if isinstance(value, list | tuple) else [value])
        ]
        if all(any(Path().glob(item)) for item in inputs):
            if (out := options.get("out")) and Path(out).exists():  # the pages reuse names
                (shutil.rmtree if Path(out).is_dir() else os.remove)(out)
            print(example, example.text)
            CLI(example.words[1:], standalone_mode=False)
            assert not out or Path(out).exists()
            executed.add(example.words[1])
    assert executed == {*OFFLINE_COMMANDS}
    # The other blocks of Python have a placeholder, or only define a function.
    programs = [item for item in EXAMPLES if item.language == "python" and "import otter" in item.text]
    for example in programs:
        print(example)
        exec(example.text, {})
    assert len(programs) >= 2


@pytest.mark.parametrize("example", {item.text: item for item in COMMANDS["make"]}.values(), ids=str)
def test_make_has_the_target(example):
    assert run_command(ROOT, "make", "--dry-run", *example.words[1:])


@pytest.mark.parametrize("example", COMMANDS["pytest"], ids=str)
def test_the_tests_that_are_named_exist(example):
    paths = [word.partition("::")[0] for word in example.words if word.startswith("tests")]
    assert paths and all((ROOT / path).exists() for path in paths)
