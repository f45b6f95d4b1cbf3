from dataclasses import dataclass
from enum import Enum, auto


class Health(Enum):
    SUSCEPTIBLE = auto()
    INFECTIOUS = auto()
    RECOVERED = auto()


@dataclass(frozen=True, kw_only=True)
class Params:
    homes: int = 150
    contacts: int = 5
    p_home: float = 0.15
    p_community: float = 0.06
    p_recover: float = 0.2
