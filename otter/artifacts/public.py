"""The public paths of artifacts. They hold copies of current artifacts only, besides the user's own files."""

import logging
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from glob import escape
from pathlib import Path

from otter.artifacts.claims import Claims
from otter.artifacts.keys import Artifacts
from otter.artifacts.publish import FIGURES_DIRECTORY, get_copy_index
from otter.artifacts.spec import ArtifactSpec
from otter.artifacts.store import ArtifactStore, rename_aside
from otter.config.tasks import WEATHER
from otter.core.run_directory import CODE_DIRECTORY, RUN_FILES, WEIGHTS_FILE
from otter.experiment.specs import Experiment, Variant
from otter.reporting.catalogue import DOCUMENT
from otter.runtime.checksums import compute_checksum, read_checksums
from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)


def list_public_files(results: Path, with_figures: bool) -> Iterator[Path]:
    """Yield the files and exports that exist at public paths under `results`, and in figures/."""
    patterns = ("data_report.md", f"{DOCUMENT}.pdf", "runs/*/*", "scores/*/*", "tables/*", "figures/*")
    paths = [path for pattern in patterns for path in results.glob(pattern)]
    paths += FIGURES_DIRECTORY.glob("*.pdf") if with_figures else ()
    yield from (path for path in paths if path.is_file() and not path.is_symlink())
    yield from (path.parent for path in results.glob("forecasts/*.zarr/.zattrs"))


class PublicPaths:
    def __init__(
        self,
        experiment: Experiment,
        artifacts: Artifacts,
        reports: Mapping[str, ArtifactSpec],
        store: ArtifactStore,
        claims: Claims,
        document: ArtifactSpec,
    ) -> None:
        self.experiment, self.artifacts, self.reports = experiment, artifacts, reports
        self.store, self.claims, self.results = store, claims, store.results
        self.data_report = self.results / "data_report.md"
        self.document = self.results / f"{DOCUMENT}.pdf"
        self._document_spec = document
        self.owns_figures = experiment.variant is Variant.FULL  # the directory figures/

    def list_run_files(self, name: str) -> list[Path]:
        return [self.results / "runs" / name / file for file in RUN_FILES]

    def list_score_files(self, name: str, task: str | None = WEATHER) -> list[Path]:
        files = ("metrics.csv", "ranks.csv", "spectra.csv") if task == WEATHER else ("vrmse.csv",)
        return [self.results / "scores" / name / file for file in files]

    def list_table_files(self, name: str) -> list[Path]:
        return [self.results / "tables" / f"{name}.{suffix}" for suffix in ("csv", "md", "tex", "html")]

    def list_figure_files(self, name: str, has_csv: bool = False) -> list[Path]:
        png, pdf, csv = (self.results / "figures" / f"{name}.{suffix}" for suffix in ("png", "pdf", "csv"))
        return [png, pdf, *[FIGURES_DIRECTORY / pdf.name] * self.owns_figures, *[csv] * has_csv]

    def list_report_files(self, name: str) -> list[Path]:
        if name in self.experiment.tables:
            return self.list_table_files(name)
        return self.list_figure_files(name, self.experiment.figures[name].definition.has_csv)

    def get_export(self, name: str) -> Path:
        return self.results / "forecasts" / f"{name}.zarr"

    @cached_property
    def originals(self) -> dict[Path, ArtifactSpec]:
        artifacts, systems = self.artifacts, self.experiment.systems
        groups = [([self.data_report], artifacts.split), ([self.document], self._document_spec)]
        groups += [(self.list_run_files(name), spec) for name, spec in artifacts.runs.items()]
        groups += [(self.list_score_files(n, systems[n].task), spec) for n, spec in artifacts.scores.items()]
        groups += [([self.get_export(name)], spec) for name, spec in artifacts.exports.items()]
        groups += [(self.list_report_files(name), spec) for name, spec in self.reports.items()]
        return {copy: spec for copies, spec in groups for copy in copies}

    def is_current(self, copy: Path) -> bool:
        if (spec := self.originals.get(copy)) and self.store.is_begun(spec):
            directory, actual = self.store.get_directory(spec), copy / ".zattrs" if copy.is_dir() else copy
            original = self.store.get_marker(spec) / ".zattrs" if copy.is_dir() else directory / copy.name
            needs_code = copy.name == WEIGHTS_FILE and (directory / CODE_DIRECTORY).exists()
            if needs_code and not copy.with_name(CODE_DIRECTORY).exists():
                return False
            with suppress(OtterError, FileNotFoundError):
                expected = read_checksums(directory).get(copy.name) or compute_checksum(original)
                return compute_checksum(actual) == expected
        return False

    def is_published(self, copy: Path) -> bool:
        """Return True if otter wrote `copy`, and the user has not edited it."""
        if copy.is_dir():
            has_name = copy in self.originals or any(self.store.root.glob(f"forecasts/{escape(copy.stem)}-*"))
            return has_name and all(file.stat().st_nlink > 1 for file in copy.rglob("*") if file.is_file())
        index = get_copy_index(copy)
        return index.exists() and f"{compute_checksum(copy)} {copy}" in index.read_text().splitlines()

    def list_stale(self) -> list[Path]:
        """Return the published copies that are not current, except those that a config names."""
        copies = (c for c in list_public_files(self.results, self.owns_figures) if not self.is_current(c))
        return [copy for copy in copies if self.is_published(copy) and not self.claims.find_user(copy)]

    def remove_stale(self, outputs: Collection[Path]) -> None:
        """Remove the stale copies, and rename the user's own files that are among the jobs' `outputs`."""
        for copy in self.list_stale():
            if copy.name == WEIGHTS_FILE and not self._has_original(copy):  # the last copy of a model
                (directory := self.store.root / "runs" / f"{copy.parent.name}.unlisted").mkdir(parents=True)
                directory = rename_aside(directory, "since")
                for path in filter(Path.exists, (copy, copy.with_name(CODE_DIRECTORY))):
                    shutil.move(path, directory)
            else:
                self._remove_code(copy)
                shutil.rmtree(copy) if copy.is_dir() else copy.unlink()
            if copy.parent.parent.name in ("runs", "scores") and not any(copy.parent.iterdir()):
                copy.parent.rmdir()
        for copy in list(list_public_files(self.results, self.owns_figures)):
            if copy in outputs and not self.is_published(copy):
                logger.warning("%s was edited. It is kept as %s.", copy, rename_aside(copy, "edited"))
        for output in outputs:
            if output in self.originals:
                self._remove_code(output)

    def _remove_code(self, copy: Path) -> None:
        """If `copy` is a weights file, remove the code beside it, or rename that if the user edited it."""
        if copy.name == WEIGHTS_FILE and (code := copy.with_name(CODE_DIRECTORY)).exists():
            files = (path for path in code.rglob("*") if path.is_file() and path.suffix != ".pyc")
            if all(map(self.is_published, files)):
                shutil.rmtree(code)
            else:
                logger.warning("%s was edited. It is kept as %s.", code, rename_aside(code, "edited"))

    def _has_original(self, weights: Path) -> bool:
        return compute_checksum(weights) in map(
            compute_checksum, self.store.root.glob(f"runs/*/{WEIGHTS_FILE}")
        )
