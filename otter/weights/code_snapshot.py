"""Copy a run's custom code into its directory, because the weights need this exact version of it."""

import sys
from collections.abc import Iterator
from pathlib import Path

from otter.config.code import CodeReference
from otter.config.run import RunConfig
from otter.core.dependencies import write_dependencies
from otter.core.run_directory import CODE_DIRECTORY
from otter.model.file_reads import list_read_files
from otter.model.user_code import MODULES_DIRECTORY, read_copied_modules
from otter.runtime.files import write_atomically

MAX_DATA_BYTES = 2**26


def _list_modules() -> dict[Path, Path]:
    """Map the file of each imported module to its path relative to its entry of sys.path."""
    modules = {}
    for name, module in list(sys.modules.items()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            packages = name.split(".") if Path(file).stem == "__init__" else name.split(".")[:-1]
            modules[Path(file).absolute().resolve()] = Path(*packages, Path(file).name)
    return modules


def _iterate_files(code: CodeReference) -> Iterator[tuple[Path, bytes]]:
    """Yield the sources of `code`, the other modules that it imported, and the small data files beside it."""
    sources, modules = code.read_verified_sources(), _list_modules()
    source_directory = next(iter(sources.values())).path.parent
    yield from ((Path(name), source.text) for name, source in sources.items())
    for path in map(Path.resolve, list_read_files(code)):
        if path in modules:
            yield MODULES_DIRECTORY / modules[path], path.read_bytes()
        elif path.is_relative_to(source_directory) and path.stat().st_size <= MAX_DATA_BYTES:
            yield path.relative_to(source_directory), path.read_bytes()
    for name, source in read_copied_modules(source_directory).items():
        yield MODULES_DIRECTORY / name, source.text


def snapshot_custom_code(settings: RunConfig, run_directory: Path) -> None:
    """Copy the code of `settings` whose file is known, and record what it has read in this process."""
    if not (codes := [code for code in settings.code_references if code.file]):
        return
    with write_atomically(run_directory / CODE_DIRECTORY) as directory:
        for role, code in (("network", settings.model.network), ("loss", settings.training.loss)):
            if not (isinstance(code, CodeReference) and code.file):
                continue
            for name, content in _iterate_files(code):
                (path := directory / role / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
    write_dependencies(run_directory, set().union(*map(list_read_files, codes)))
