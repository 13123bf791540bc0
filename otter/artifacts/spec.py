"""The description of an artifact: a directory of the store that jobs write."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from otter.core.run_directory import COST_FILE


class Kind(Enum):
    """Each value is a category, the subdirectory of the store, and the file that is written last."""

    FRAMES = ("data", "frames", "moments.npz")
    SPLIT = ("data", "data", "dataset.json")
    DEVIATION = ("data", "data", "climatology_std.json")
    WAVES = ("data", "well", "")
    TRAJECTORIES = ("data", "well", "trajectories.json")
    TRAINING = ("runs", "runs", COST_FILE)  # or an import
    SELECTION = ("selections", "runs", COST_FILE)
    SCORE_PARTS = ("parts", "score_parts", "")
    SCORES = ("scores", "scores", "system.json")
    TASK_SCORES = ("scores", "task_scores", "system.json")
    CASES = ("cases", "cases", "cases.json")  # the forecasts of the paper's maps
    EXPORT = ("exports", "forecasts", "forecast.zarr")
    CROSSCHECK = ("crosschecks", "crosschecks", "crosscheck.json")
    RIVALS = ("rivals", "rivals", "rivals.csv")
    REPORT = ("reports", "outputs", "provenance.json")

    def __init__(self, category: str, subdirectory: str, marker_name: str) -> None:
        self.category, self.subdirectory, self.marker_name = category, subdirectory, marker_name
        self.is_data, self.is_scores = category == "data", category == "scores"


@dataclass(frozen=True, eq=False)
class ArtifactSpec:
    kind: Kind
    name: str  # only a label: specs with one kind and key are one artifact
    key: str  # the digest of its settings and of its inputs' keys
    stages: tuple[str, ...] = ()  # whose source makes it: see `otter.runtime.source`
    inputs: tuple["ArtifactSpec", ...] = ()
    marker_name: str | None = None  # in place of its kind's

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArtifactSpec) and (self.kind, self.key) == (other.kind, other.key)

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def ancestors(self) -> tuple["ArtifactSpec", ...]:
        """The transitive inputs, each after its own."""
        return tuple(dict.fromkeys(spec for direct in self.inputs for spec in (*direct.ancestors, direct)))

    @cached_property
    def all_stages(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(stage for spec in (*self.ancestors, self) for stage in spec.stages))
