"""Saves the global random generators, which a script uses without holding them in any variable."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

_ACCESSORS = {
    "random": ("getstate", "setstate"),
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
    "torch.cuda": ("get_rng_state_all", "set_rng_state_all"),
    "torch.mps": ("get_rng_state", "set_rng_state"),
}


def capture() -> dict[str, object]:
    return {
        name: getattr(sys.modules[name], _ACCESSORS[name][0])() for name in filter(_is_in_use, _ACCESSORS)
    }


def restore(states: dict[str, object]) -> None:
    for name, state in states.items():
        getattr(import_module(name), _ACCESSORS[name][1])(state)


def _is_in_use(name: str) -> bool:
    if (module := sys.modules.get(name)) is None:
        return False
    if name == "torch.cuda":
        return bool(module.is_initialized())  # Asking for its state would start the GPU.
    if name == "torch.mps":
        return bool(sys.modules["torch"].backends.mps.is_available())
    return hasattr(module, _ACCESSORS[name][0])


def position_readers() -> dict[type, Callable[[Any], object]]:
    """Returns the classes of generators, each with a function whose value changes when one is drawn from."""
    readers: dict[type, Callable[[Any], object]] = {}
    if core := sys.modules.get("_random"):
        readers[core.Random] = lambda generator: hash(core.Random.getstate(generator))
    if numpy := sys.modules.get("numpy.random"):
        readers[numpy.BitGenerator] = lambda generator: _comparable(generator.state)
    if _is_in_use("torch"):
        readers[sys.modules["torch"].Generator] = lambda generator: generator.get_state().tolist()
    return readers


def is_global(generator: object) -> bool:
    """Returns whether `capture` saves this generator."""
    numpy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    saved = (
        getattr(sys.modules.get("random"), "_inst", None),
        getattr(numpy, "_bit_generator", None),
        getattr(sys.modules.get("torch"), "default_generator", None),
    )
    return any(generator is each for each in saved)


def _comparable(state: Any) -> object:
    if isinstance(state, dict):
        return {name: _comparable(value) for name, value in state.items()}
    return state.tobytes() if hasattr(state, "tobytes") else state
