"""Chooses the recipe for each object."""

import copyreg
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

from harvester_checkpoint.frames.heap import (
    addresses,
    containers,
    definitions,
    extents,
    instances,
    iterators,
    streams,
)
from harvester_checkpoint.frames.heap.recipe import Labelled, Recipe, Recipes, look_up, own_reduction, same
from harvester_checkpoint.frames.libraries import parts
from harvester_checkpoint.frames.libraries.baseline import Baseline
from harvester_checkpoint.frames.refusal import LET_GO, Unsavable, name_of
from harvester_checkpoint.frames.stack import reading
from harvester_checkpoint.frames.stack.continuation import Frame, continuation

_FRAME_FIELDS = [each.name for each in fields(Frame)]


@dataclass
class Findings:
    """What one pass over the objects found out too late to use. The next pass starts with it."""

    hashed_by_address: set[type] = field(default_factory=set)
    picklable: set[type] = field(default_factory=set)
    """Instances of these classes cannot be copied field by field, but know how to pickle themselves."""
    addresses: dict[int, object] = field(default_factory=dict)
    """This maps addresses to objects. It is empty unless the job keeps the `id` of an object."""
    builtins: set[str] = field(default_factory=set)
    """The job's own code uses these, out of `id` and `hash`."""


@dataclass(eq=False)
class Reference:
    """Stands for a library's object, which the resumed job finds again by its path from a module."""

    path: tuple[Any, ...]
    description: str


def describe(value: Any) -> str:
    """Describes a value well enough to notice if its path leads to something else on another machine."""
    kind = type(value)
    if kind is FunctionType:  # Its own name may have been changed since.
        return f"function {value.__code__.co_name}"
    is_named = kind is BuiltinFunctionType or issubclass(kind, type)
    return f"{kind.__name__} {value.__name__}" if is_named else kind.__name__


class RecipeChooser:
    """Finds the recipe for an object: from an adapter, its native base class, or its own pickling."""

    def __init__(
        self,
        baseline: Baseline,
        recipes: Recipes,
        running: dict[int, Frame],
        saved_whole: set[int],
        is_own: Callable[[str], bool],
    ) -> None:
        self.findings = Findings()
        self.baseline = baseline
        self._running = running
        self._is_own = is_own
        self._saved_whole = saved_whole
        self._recipes = (
            containers.RECIPES
            | definitions.RECIPES
            | extents.RECIPES
            | iterators.RECIPES
            | streams.RECIPES
            | recipes
        )
        self._kinds: dict[type, tuple[list[Any], type, dict[str, Any]]] = {}

    def reference_to(self, value: Any) -> Reference | None:
        if (node := self.baseline.nodes.get(id(value))) is None or type(value) in (tuple, frozenset):
            return None
        if id(value) in self._saved_whole:
            return None
        was_given_other_code = (
            type(value) is FunctionType and node.seen and node.seen[0][1][0] is not value.__code__
        )
        description = "" if was_given_other_code or type(value) is not node.kind else describe(value)
        return Reference(self._path_by_name(value) or self.baseline.path_of(node), description)

    def recipe_for(self, value: Any) -> Recipe:
        kind = type(value)
        if kind is CodeType:
            self.note_code(value)
        if kind is Frame:
            return Recipe(continuation, [getattr(value, name) for name in _FRAME_FIELDS])
        if kind is Labelled:
            if isinstance(value.call, Unsavable):
                raise value.call
            return Recipe(same, (value.call,))
        if kind is GeneratorType:
            return self._generator(value)
        if issubclass(kind, type):
            return definitions.class_recipe(value, self._earlier_siblings(value))
        if kind not in self._kinds:
            special = [
                self._recipes[name] for base in kind.__mro__ if (name := name_of(base)) in self._recipes
            ]
            self._kinds[kind] = special, instances.native_base(kind), parts.attributes_of(kind)
        special, native, attributes = self._kinds[kind]
        if kind in self.findings.picklable:
            return own_reduction(value)
        recipe = next(filter(None, (each(value) for each in special)), None) or self._general(value, native)
        if recipe.make is look_up and recipe.arguments[0] not in self.baseline.modules:
            raise Unsavable(f"{recipe.arguments[1]}, a {name_of(kind)} that no import makes", LET_GO)
        if recipe.is_whole or not attributes:
            return recipe
        return recipe._replace(steps=[*recipe.steps, *instances.attribute_steps(value, attributes)])

    def can_pickle_itself(self, value: object) -> bool:
        kind = type(value)
        if kind in self.findings.picklable or kind not in self._kinds or self._kinds[kind][0]:
            return False
        own = (base for base in kind.__mro__[: kind.__mro__.index(self._kinds[kind][1])])
        hooks = {"__reduce__", "__reduce_ex__", "__setstate__"}
        return kind in copyreg.dispatch_table or any(hooks & vars(base).keys() for base in own)

    def note_members(self, members: Any) -> None:
        """Notes which members of a set are hashed by address, since that decides the set's order."""
        for member in members:
            kind = type(member)
            if issubclass(kind, tuple | frozenset):
                self.note_members(member)
            elif self._may_keep_its_hash(kind):
                self.findings.hashed_by_address.add(kind)

    def note_code(self, code: CodeType) -> None:
        if self._is_own(code.co_filename) and (used := addresses.builtins_used_by(code)):
            addresses.check_calculations(code)
            self.findings.builtins |= used

    def keeps_its_hash(self, value: object) -> bool:
        """Returns whether the object's hash is saved with it, or does not come from its address."""
        kind = type(value)
        return kind in self.findings.hashed_by_address or parts.hash_function(kind) is not object.__hash__

    def _may_keep_its_hash(self, kind: type) -> bool:
        is_by_address = parts.hash_function(kind) is object.__hash__
        return is_by_address and id(kind) not in self.baseline.nodes and instances.native_base(kind) is object

    def _general(self, value: Any, native: Any) -> Recipe:
        kind = type(value)
        if "hash" in self.findings.builtins and self._may_keep_its_hash(kind):
            self.findings.hashed_by_address.add(kind)
        if kind in self.findings.hashed_by_address or parts.hash_function(kind) is instances.pinned_hash:
            return instances.with_same_hash(value)
        if native in (set, frozenset):
            self.note_members(native.__iter__(value))
        return containers.BY_NATIVE_BASE.get(native, instances.by_native_reduction)(value)

    def _generator(self, generator: Any) -> Recipe:
        names = generator.__name__, generator.__qualname__
        if id(generator) in self._running:
            return Recipe(reading.revive, (self._running[id(generator)], False, *names))
        if generator.gi_frame is None:
            return Recipe(reading.finished, names)
        return Recipe(reading.revive, (*reading.suspended(generator), *names))

    def _earlier_siblings(self, kind: type) -> list[type]:
        own_bases = (base for base in kind.__bases__ if id(base) not in self.baseline.nodes)
        families: Iterator[list[type]] = (
            type.__subclasses__(base) for base in own_bases if not parts.is_fixed_class(base)
        )
        return [family[place - 1] for family in families if (place := [*map(id, family)].index(id(kind)))]

    def _path_by_name(self, value: Any) -> tuple[Any, ...] | None:
        """Returns the path to a function, class or namespace by its own name, which is the most reliable
        path.
        """
        kind = type(value)
        name = None
        if kind in (FunctionType, BuiltinFunctionType) or issubclass(kind, type):
            module = value.__module__
            name = value.__name__
        elif kind is dict and type(module := value.get("__name__")) is str:
            return (
                (module, 0, "__dict__")
                if module in self.baseline.modules
                and parts.namespace_of(self.baseline.modules[module].value) is value
                else None
            )
        else:
            return None
        node = self.baseline.modules.get(module) if type(module) is str else None
        if node is None or type(node.value) is not ModuleType or not node.seen:
            return None
        namespace = self.baseline.nodes.get(id(vars(node.value)))
        keys, values = namespace.seen[0] if namespace else ((), ())
        is_there = keys and name in keys and values[keys.index(name)] is value
        return (module, 0, "__dict__", 0, name) if is_there else None
