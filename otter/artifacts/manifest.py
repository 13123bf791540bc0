"""What an artifact was made from. The manifest is written before the artifact's first job starts."""

from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field, ValidationError

from otter.config.record import Record
from otter.runtime.checksums import MANIFEST_FILE
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_record
from otter.runtime.source import Source, get_source, is_equivalent

FORMAT = 1


class Manifest(Record):
    stages: tuple[str, ...]  # those that its own jobs run
    # For its own stages and its ancestors'. A stage has several if work resumed after `otter keep`.
    sources: dict[str, tuple[Source, ...]]
    # A training is not reproducible on every device, so each has a random id. These are by key.
    training_ids: dict[str, str]
    input_directories: tuple[str, ...] = ()  # prepared data has paths into exactly these
    kept_files: tuple[str, ...] = ()  # edited, and accepted with `otter keep`, since its inputs were made
    defect: str | None = None  # why it must never be used
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))

    def write(self, directory: Path) -> None:
        write_record(directory / MANIFEST_FILE, FORMAT, self.model_dump(mode="json"))


def read_manifest(directory: Path) -> Manifest | None:
    if not (path := directory / MANIFEST_FILE).exists():
        return None
    try:
        return Manifest.model_validate(read_record(path, FORMAT))
    except (OtterError, ValidationError) as error:
        problem = error if isinstance(error, OtterError) else f"{path} is corrupt."
        raise OtterError(f"{problem} Restore it, or delete {directory} to make it again.") from None


def check_planned_source(output: Path) -> None:
    """Raise if the source of the job that writes `output` has changed since the job was planned."""
    manifest = next(filter(None, map(read_manifest, output.parents[:3])), None)
    for stage, planned in [(s, manifest.sources[s][-1]) for s in manifest.stages] if manifest else ():
        if not is_equivalent(stage, planned, current := get_source(stage)):
            files = ", ".join(planned.list_changed_files(current))
            raise OtterError(f"{files} changed after this job was planned. Start Snakemake again.")
