"""The `tasks` section of the config: trajectories in The Well's format."""

from typing import Annotated, NamedTuple

from pydantic import Field, PositiveInt

from otter.config.record import Name, Record

WEATHER = "weather"
ACOUSTICS = "acoustics"  # the task, and its row, that represent the paper's experiment
ROLLOUT_STEPS = 30
# The Well's two windows: steps of a rollout, counted from 1, with both ends included.
WINDOWS = ((6, 12), (13, 30))
SPLIT_DIRECTORIES = {"train": "train", "validation": "valid", "test": "test"}


class Release(NamedTuple):
    """A published data set. Each file holds 100 trajectories of 256 x 256 cells."""

    chunks: dict[str, range]
    frames: int
    seconds: float  # from the first frame to the last

    def count_trajectories(self, split: str) -> int:
        return TRAJECTORIES_PER_FILE * len(self.chunks[split])


TRAJECTORIES_PER_FILE, CELLS, CHANNELS, STATICS = 100, 256, 3, 2
_TWENTY_CHUNKS = {"train": range(16), "validation": range(16, 18), "test": range(18, 20)}
RELEASES = {
    "acoustic_scattering_discontinuous": Release(_TWENTY_CHUNKS, 102, 2),
    # Chunks 28 to 31 are not in The Well's registry.
    "acoustic_scattering_inclusions": Release(
        {"train": range(28), "validation": range(32, 36), "test": range(36, 40)}, 102, 2
    ),
    "acoustic_scattering_maze": Release(_TWENTY_CHUNKS, 202, 4),
}

Count = Annotated[int, Field(gt=0, le=10_000)]


class AcousticSimulation(Record):
    """Simulated acoustic scattering."""

    cells: Annotated[int, Field(ge=16, le=512)]
    trajectories: tuple[Count, Count, Count]  # to train, validate and test on
    frames: Annotated[int, Field(ge=6, le=1000)] | None = None  # None: as published
    seed: Annotated[int, Field(ge=0)] = 0


class TaskSettings(Record):
    dataset: Name
    enabled: bool = True
    source: str | None = None  # a directory or URL; None: the simulation
    simulation: AcousticSimulation | None = None
    logarithmic: tuple[str, ...] = ()  # constant fields that the model sees as their logarithm
    scored_trajectories: PositiveInt | None = None  # None: the whole test split
    # The frame, counted from 0, that the paper's rollouts predict first. None: only The Well's protocol.
    rollout_start: PositiveInt | None = None
    revision: int = 0
    fingerprint: str | None = None  # of a bundle's source files, which may be absent
