"""What passes between the worker and the model loop, which may be in another process."""

from typing import NamedTuple, Protocol

from inference.interface.backend import EngineRequest
from inference.interface.control import DesiredState, Reached
from inference.interface.fairness import Capacity
from inference.interface.output import Gaps, StepResult

STEPS_AHEAD = 100  # how far the model may run ahead of a worker that cannot write


class Commands(NamedTuple):
    adds: list[EngineRequest]
    drops: list[str]  # the keys of requests
    taken_steps: int  # the worker has taken all the output of this many steps
    desired: DesiredState | None = None


class EngineStats(NamedTuple):
    sequences: int = 0
    kv_tokens_used: int = 0
    is_healthy: bool = True
    fault: str | None = None


class Report(NamedTuple):
    result: StepResult
    capacity: Capacity
    stats: EngineStats
    adds: int  # how many requests the loop has received. `capacity` leaves out any later ones
    steps: int  # the loop has reported all the output of this many steps
    # Only for a backend that holds its output back. Such output has waited long enough, so all of it is urgent.
    spellings: dict[int, str] | None = None  # as `Spellings` gives them
    gaps: Gaps | None = None
    reached: Reached | None = None  # if that has changed. It holds for the output of later reports


class Channel(Protocol):
    """The model loop's end of the way to the worker."""

    stopping: bool

    def take_commands(self, seconds: float) -> Commands | None:
        """Waits up to this long for any."""

    def report(self, report: Report) -> None: ...
