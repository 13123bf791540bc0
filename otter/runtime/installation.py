"""The directories of the installed package and its workflow."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel has the workflow inside the package; a checkout has it beside the package.
_PACKAGED_WORKFLOW = PACKAGE_DIRECTORY / "workflow"
WORKFLOW_DIRECTORY = _PACKAGED_WORKFLOW if _PACKAGED_WORKFLOW.is_dir() else PACKAGE_DIRECTORY.parent
