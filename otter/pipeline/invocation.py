"""Open the plan that a command line asks for, and pass it on to later commands and to cluster jobs."""

import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, Self

from snakemake.cli import parse_args, parse_config

from otter.artifacts.inputs import Aliases, identify_inputs, read_imported_config
from otter.artifacts.keys import Artifacts
from otter.artifacts.migration import fixed_rows
from otter.artifacts.spec import ArtifactSpec
from otter.artifacts.store import ArtifactStore
from otter.config.code import pin_code_digests
from otter.config.command_line import validate_config_option
from otter.config.load import USER_CONFIG_PATH, load_config, merge_layers, read_yaml, validate_record
from otter.config.record import compute_digest
from otter.config.schema import Config
from otter.experiment.resolve import resolve_experiment
from otter.experiment.specs import Variant, find_variant
from otter.pipeline.plan import Plan, get_results_directory
from otter.runtime.credentials import CredentialMask, get_private_directory
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, redact_credentials, write_record
from otter.runtime.installation import PACKAGE_DIRECTORY
from otter.runtime.source import STAGES, Source

LAST_RUN_PATH = Path("results") / "last_run.json"
FROZEN = "frozen"  # the `--config` key that names a frozen plan
CLUSTER_RESOURCE = "slurm_gpus"  # only the slurm profile limits it
REMEMBERED = ("data", "source")
VARIANT_TARGETS = {
    Variant.REHEARSAL: "shortens every job",
    Variant.SAMPLE: "has data and results of its own",
    Variant.RELEASED: "has data and results of its own",
}


@dataclass(frozen=True)
class Invocation:
    """What a Snakemake command line asks for."""

    config: Mapping[str, Any] = field(default_factory=dict)
    config_files: Sequence[Path] = ()
    targets: Sequence[str] = ()
    on_cluster: bool = False
    only_reports: bool = False  # it makes a report, and runs no job

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> Self:
        """Parse Snakemake's `arguments`, for otter's own commands."""
        parsed = parse_args(list(arguments))[1]
        config = validate_config_option(arguments, parse_config(parsed.config))
        only_reports = bool(parsed.report or parsed.reporter) and not parsed.report_after_run
        on_cluster = CLUSTER_RESOURCE in (parsed.resources or {})
        return cls(config, parsed.configfile or (), list(parsed.targets), on_cluster, only_reports)

    @classmethod
    def from_workflow(cls, workflow: Any) -> Self:
        """Read the settings of a Snakefile's `workflow`.

        Snakemake has no interface for its targets, `--report` or a repeated option while it reads a
        Snakefile. The command line is consulted for these alone, and parsed only if it mentions one.
        """
        arguments, settings = sys.argv[1:], workflow.config_settings
        if any(find_variant(word) is not Variant.FULL or word.startswith("--report") for word in arguments):
            return cls.from_arguments(arguments)
        on_cluster = CLUSTER_RESOURCE in workflow.resource_settings.resources
        return cls(
            validate_config_option(arguments, settings.config), settings.configfiles, arguments, on_cluster
        )

    @property
    def variant(self) -> Variant:
        variants = {find_variant(str(target)) for target in self.targets}
        variant = next((variant for variant in VARIANT_TARGETS if variant in variants), Variant.FULL)
        if len(variants) > 1:
            raise OtterError(f"The target {variant} {VARIANT_TARGETS[variant]}, so name no other beside it.")
        return variant


def open_plan(invocation: Invocation) -> Plan:
    if name := invocation.config.get(FROZEN):
        record = read_record(get_private_directory() / f"{name}.json", 1)
        sources = {stage: Source(**source) for stage, source in record["sources"].items()}
        config = validate_record(Config, record["config"])
        return Plan(config, Variant(record["variant"]), record["on_cluster"], sources.__getitem__)
    overrides, variant = _merge_overrides(invocation), invocation.variant
    follows_base = overrides.pop(fixed_rows.SETTING, None)
    config = load_config(overrides["preset"], overrides)
    store = ArtifactStore(get_results_directory(config.preset, Variant.FULL), config.cluster.scratch)

    def build_runs(config: Config) -> dict[str, ArtifactSpec]:
        experiment = resolve_experiment(config, Variant.FULL, read_imported_config)
        return Artifacts(
            experiment, identify_inputs(experiment, store), Aliases.read(store).digests, False
        ).runs

    if not variant.is_released:
        fixed_rows.check_fixed_rows(store, overrides, follows_base, build_runs)
    named_inputs = {key: invocation.config.get(key) for key in ("runs", "forecasts", "data", "tasks")}
    identity = [[str(Path(path).resolve()) for path in invocation.config_files], str(named_inputs)]
    plan = Plan(config, variant, invocation.on_cluster, invocation=identity, targets=invocation.targets)
    plan.register_claims()
    return plan


def _merge_overrides(invocation: Invocation) -> dict[str, Any]:
    """With no preset named: `paper` on a cluster or for `released`, else this directory's last, else demo."""
    files = [*[USER_CONFIG_PATH] * USER_CONFIG_PATH.exists(), *invocation.config_files]
    overrides = merge_layers(*map(read_yaml, files), invocation.config)
    if "preset" not in overrides:
        last = read_record(LAST_RUN_PATH, 1) if LAST_RUN_PATH.exists() else {"preset": "demo"}
        if (invocation.on_cluster or invocation.variant.is_released) and last["preset"] != "paper":
            last = {"preset": "paper"}
        if overrides.keys() & REMEMBERED:
            last = {"preset": "local" if last["preset"] in ("demo", "gcm") else last["preset"]}
        if last.pop("credentials", False):
            last["data"] = _restore_credentials(last["data"])
        overrides = merge_layers(last, overrides)
    return overrides | {"preset": str(overrides["preset"]).lower()}


def remember_preset(plan: Plan) -> None:
    """Store the settings that later commands in this directory inherit."""
    last = plan.config.model_dump(include={"preset", *REMEMBERED}, exclude_none=True)
    if (data := plan.config.data) and data != redact_credentials(data):
        write_record(get_private_directory() / "data.json", 1, {redact_credentials(data): data})
        last |= {"data": redact_credentials(data), "credentials": True}
    write_record(LAST_RUN_PATH, 1, last)


def _restore_credentials(url: str) -> str:
    with suppress(OtterError, KeyError):
        return str(read_record(get_private_directory() / "data.json", 1)[url])
    raise OtterError(f"The last run here read {url} with credentials. Give that URL again with data=.")


def hide_credentials(workflow: Any, config: Config) -> None:
    """Keep the credentials of `config` out of Snakemake's logs, metadata, reports and job scripts.

    Call it before the rules are defined. Each of their `params` then has placeholders, which a job restores.
    """
    mask = CredentialMask(config.model_dump(mode="json"))
    sys.argv[:] = map(redact_credentials, map(mask.apply, sys.argv))  # the log begins with the command line
    if not mask.placeholders:
        return

    def mask_param(value: Any) -> Any:
        if callable(value):
            return wraps(value)(lambda *args, **kwargs: mask_param(value(*args, **kwargs)))
        if isinstance(value, list):
            return list(map(mask_param, value))
        return mask.apply(value) if isinstance(value, str) else value

    declare_params = workflow.params
    workflow.params = lambda *args, **kwargs: declare_params(
        *map(mask_param, args), **{name: mask_param(value) for name, value in kwargs.items()}
    )
    for name in ("log", "metadata"):  # an earlier release's files here have the credentials
        with suppress(OSError):
            Path(".snakemake", name).chmod(0o700)


def freeze_plan(plan: Plan) -> list[str]:
    """Store the whole config, and return the `--config` of the jobs that read the Snakefile on a cluster.

    They may start days later, after files were edited, and their arguments pass through a shell.
    """
    experiment = plan.experiment
    record = {
        "config": pin_code_digests(
            experiment.user_config.model_dump(mode="json"), experiment.code_references
        ),
        "sources": {stage: asdict(plan.store.get_source(stage)) for stage in STAGES},
        "variant": experiment.variant,
        "on_cluster": plan.on_cluster,
    }
    name = f"config-{compute_digest(json.dumps(record))}"
    write_record(get_private_directory() / f"{name}.json", 1, record)
    return [f"{FROZEN}={name}"]


def build_python_command(in_conda: bool) -> str:
    """Return the jobs' interpreter: this one, unless Snakemake gives them a conda environment."""
    if not in_conda:
        return shlex.quote(sys.executable)
    # A directory with the package alone: its neighbours in site-packages would shadow the environment's.
    directory = Path(".snakemake").absolute() / f"package-{compute_digest(str(PACKAGE_DIRECTORY))}"
    directory.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (directory / "otter").symlink_to(PACKAGE_DIRECTORY)
    return f"PYTHONPATH={shlex.quote(str(directory))} python"
