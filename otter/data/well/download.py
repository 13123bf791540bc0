"""Download one large file of The Well."""

from pathlib import Path

from otter.data.io.download import download_file
from otter.data.well.file import WellFile
from otter.runtime.files import redact_credentials


def download_well_file(url: str, path: Path, attempts: int) -> None:
    """Download `url`. `path` appears only once the file is complete and opens."""
    download_file(url, path, attempts, lambda partial: WellFile(partial, redact_credentials(url)).close())
