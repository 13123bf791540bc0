"""Import a user's Python file, and report its exceptions with their source lines."""

import builtins
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils.checkpoint import _StopRecomputationError

from otter.config.code import CodeReference, SourceFile, relativise_path
from otter.config.record import compute_digest
from otter.model.file_reads import record_reads
from otter.runtime.errors import OtterError, suggest_choice

# In a run's copy of its code: the modules that training imported from elsewhere on sys.path.
MODULES_DIRECTORY = Path("external-modules")


class _Package(MetaPathFinder, Loader):
    """An importer of the user's files as a separate package, from the exact text that was hashed.

    Two rows can therefore each have a `blocks.py`, and later edits and stale bytecode have no effect.
    """

    def __init__(self, name: str, sources: Mapping[str, SourceFile]) -> None:
        self.name, self.files, self.packages = name, dict[str, SourceFile](), {name}
        for path, source in sources.items():
            parts = [name, *Path(path).parent.parts, Path(path).stem.replace(".", "_")]
            self.packages |= {".".join(parts[:end]) for end in range(1, len(parts))}
            self.files[".".join(parts).removesuffix(".__init__")] = source

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_registered = name in self.files or name in self.packages
        return ModuleSpec(name, self, is_package=name in self.packages) if is_registered else None

    def exec_module(self, module: ModuleType) -> None:
        if source := self.files.get(module.__name__):
            module.__file__ = str(source.path)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        if not level and self.find_spec(f"{self.name}.{name.partition('.')[0]}"):
            globals, level = {"__package__": self.name}, 1
        return builtins.__import__(name, globals, locals, fromlist, level)


_packages: dict[str, _Package] = {}


def read_copied_modules(source_directory: Path) -> dict[str, SourceFile]:
    paths = sorted((root := source_directory / MODULES_DIRECTORY).rglob("*.py"))
    return {str(path.relative_to(root)): SourceFile(path, path.read_bytes()) for path in paths}


def load_definition(code: CodeReference) -> Any:
    """Import and return the class or function that `code` refers to."""
    sources = code.read_verified_sources()
    source_directory = next(iter(sources.values())).path.parent
    sources = sources | read_copied_modules(source_directory) | sources  # the first is the main file
    name = f"otter_user_{compute_digest(code.digest, [str(source.path) for source in sources.values()])}"
    if name not in _packages:
        _packages[name] = _Package(name, sources)
        sys.meta_path.insert(0, _packages[name])
        if (source_directory / MODULES_DIRECTORY).is_dir():  # for imports through importlib
            sys.path.append(str(source_directory / MODULES_DIRECTORY))
    with wrap_user_errors(f"Importing {code.file}"), record_reads(code):
        module = import_module(next(iter(_packages[name].files)))
    if not callable(definition := getattr(module, code.name, None)):
        choices = [key for key, item in vars(module).items() if name in str(getattr(item, "__module__", ""))]
        choices = [choice for choice in choices if not choice.startswith("__")]
        hint = suggest_choice(code.name, choices) if choices else "It defines none."
        raise OtterError(f"{code.file} has no class or function '{code.name}'. {hint}")
    return definition


def format_user_frames(frames: Iterable[tuple[str, int | None]]) -> str:
    """Format the `frames` (file, line number) that are in user code, with their source lines."""
    texts = {str(path): text for package in _packages.values() for path, text in package.files.values()}
    return "".join(
        f"\n  {relativise_path(Path(file))}, line {line}:\n    "
        + texts[file].split(b"\n")[line - 1].decode(errors="replace").strip()
        for file, line in dict.fromkeys(frames)
        if file in texts and line
    )


def format_definition(definition: Any) -> str:
    """Format the first line of the function `definition`, or of its `forward` method."""
    code = getattr(getattr(definition, "forward", definition), "__code__", None)
    return format_user_frames([(code.co_filename, code.co_firstlineno)] if code else [])


@contextmanager
def wrap_user_errors(action: str, fallback: Any = None) -> Iterator[None]:
    """Re-raise exceptions as OtterError with their user frames, or else the definition of `fallback`."""
    try:
        yield
    except (OtterError, torch.OutOfMemoryError, _StopRecomputationError):
        raise
    except (Exception, SystemExit) as error:
        frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        frames += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
        lines, message = format_user_frames(frames) or format_definition(fallback), str(error)
        for name in _packages:
            message = message.replace(f"{name}.", "")
        raise OtterError(f"{action} failed.{lines}\n  {type(error).__name__}: {message}") from None
