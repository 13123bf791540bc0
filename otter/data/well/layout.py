"""The directory layout of a dataset from The Well's downloader."""

from pathlib import Path

from otter.config.tasks import SPLIT_DIRECTORIES


def list_split_files(directory: Path) -> dict[str, list[Path]]:
    """List each split's files in The Well's (lexicographic) order. Subdirectories hold discarded data."""
    paths = {split: (directory / "data" / name).glob("[!.]*") for split, name in SPLIT_DIRECTORIES.items()}
    return {split: sorted(p for p in paths[split] if p.suffix.lower() in (".h5", ".hdf5")) for split in paths}
