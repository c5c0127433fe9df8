"""Every random generator that a run draws from: saving, restoring and seeding them."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

GLOBAL = (torch.default_generator, np.random.mtrand._rand, random._inst)

_KINDS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_SEARCH_DEPTH, _SEARCH_ITEMS = 6, 256


def generators_in(*roots: Any) -> list[Any]:
    """Generators that these objects hold in attributes, directly or through small containers, in a stable order."""
    found: list[Any] = []
    seen = {id(generator) for generator in GLOBAL}

    def visit(item: Any, depth: int) -> None:
        if id(item) in seen or isinstance(item, type | ModuleType | FunctionType | torch.Tensor | random.SystemRandom):
            return
        seen.add(id(item))
        if isinstance(item, _KINDS):
            found.append(item)
        elif depth:
            children = item if isinstance(item, list | tuple | dict) else getattr(item, "__dict__", ())
            if len(children) <= _SEARCH_ITEMS:
                for child in dict.values(children) if isinstance(children, dict) else children:
                    visit(child, depth - 1)

    for root in roots:
        visit(root, _SEARCH_DEPTH)
    return found


def get_states(generators: Sequence[Any]) -> list[Any]:
    def state(generator: Any) -> Any:
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()

    return [state(generator) for generator in generators]


def set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=False):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)


def seed(generators: Sequence[Any], *key: int) -> None:
    """Give each generator a stream of its own that depends on `key` alone."""
    for generator, number in zip(generators, np.random.SeedSequence(key).generate_state(len(generators)), strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(int(number)).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(int(number))
        else:
            generator.seed(int(number))


def seed_run(number: int) -> None:
    """As a plain script would, so that the same seed gives the same weights in both."""
    torch.manual_seed(number)
    np.random.seed(number % 2**32)
    random.seed(number)


@contextmanager
def kept() -> Iterator[None]:
    """Afterwards the global generators, a GPU's too, go on as if nothing had been drawn or seeded inside."""
    states = get_states(GLOBAL)
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        set_states(GLOBAL, states)


@contextmanager
def seeded(*key: int, also: Sequence[Any] = ()) -> Iterator[None]:
    """Inside, every draw depends on `key` alone; afterwards the global generators go on as if nothing happened."""
    states = get_states(GLOBAL)
    seed([*GLOBAL, *also], *key)
    try:
        yield
    finally:
        set_states(GLOBAL, states)
