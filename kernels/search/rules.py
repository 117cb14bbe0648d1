"""The parameters and root exploration noise of the two selection rules, pUCT and Gumbel.

Axes: B roots, A actions.
"""

import functools
import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, override

import numpy as np
import torch
from torch import Tensor

from lzapp.configs.fields import bounded_field, inherit_field, validate_fields
from lzapp.configs.model_settings import MAX_WIDTH, SearchSettings

Generator = torch.Generator | None
Temperature = Tensor | float | None  # overrides the rule's; a tensor [B] has one for each root
MIN_POSITIVE_FLOAT = torch.finfo().tiny


@dataclass(frozen=True, kw_only=True)
class SelectionRule:
    """The parameters that both rules share. A value out of range raises `LzappError`."""

    # The factor by which one call of the model may multiply the visits of a root action.
    visit_growth: ClassVar[float]

    simulations: int = inherit_field(SearchSettings, "simulations", 50)
    parallel_leaves: int = bounded_field(1, 1, MAX_WIDTH)
    """L: each call of the model gets L consecutive rows for each root, and up to L new leaves."""
    min_range: float = inherit_field(SearchSettings, "min_range", 0.01)
    """Lower bound of the range by which a node's Q values are normalised."""
    max_range: float = inherit_field(SearchSettings, "max_range", math.inf)
    """Its upper bound under Gumbel, so that one very low Q value does not flatten the others."""
    proven_win: float = bounded_field(math.inf, 1e-12)
    """The maximum possible return. When finite, exact terminal values are backed up as proofs."""

    def __post_init__(self) -> None:
        validate_fields(self)

    def get_constants(self) -> tuple[float, float]:
        """Return the two constants of the rule's formula, in the order that the kernels take."""
        raise NotImplementedError

    def create_visit_schedule(self, action_count: int) -> np.ndarray:
        """Return int32 [M + 1, simulations], for roots that consider up to M actions.

        Entry [m, i] is the visit count of the root action of simulation i, if the root considers m
        actions. Gumbel enforces it. Under pUCT it assumes equal visits, and only sizes the calls.
        """
        raise NotImplementedError

    def get_noise_weights(self, temperature: Temperature) -> tuple[Tensor | float, float]:
        """Return the scale of the root's Gumbel noise, and the weight of its Dirichlet noise.

        `temperature` replaces pUCT's `temperature`, or multiplies Gumbel's `noise_scale`.
        """
        raise NotImplementedError

    def sample_noise(self, uniform: Tensor, gamma: Tensor, generator: Generator) -> None:
        """Fill the buffers [B, A] from which the kernels compute Gumbel and Dirichlet noise.

        `generator` may be on any device.
        """
        if generator is None or generator.device == uniform.device:
            uniform.uniform_(MIN_POSITIVE_FLOAT, generator=generator)
        else:
            samples = torch.empty_like(uniform, device=generator.device)
            uniform.copy_(samples.uniform_(MIN_POSITIVE_FLOAT, generator=generator))


@dataclass(frozen=True, kw_only=True)
class Puct(SelectionRule):
    """The pUCT rule of AlphaZero and MuZero, with Dirichlet noise on the root's prior."""

    visit_growth = 2.0

    c_init: float = inherit_field(SearchSettings, "c_init")
    c_base: float = inherit_field(SearchSettings, "c_base")
    dirichlet_alpha: float = inherit_field(SearchSettings, "dirichlet_alpha")
    dirichlet_fraction: float = inherit_field(SearchSettings, "dirichlet_fraction")
    temperature: float = inherit_field(SearchSettings, "temperature")

    @override
    def get_constants(self) -> tuple[float, float]:
        return self.c_init, self.c_base

    @override
    def create_visit_schedule(self, action_count: int) -> np.ndarray:
        counts = np.arange(min(self.parallel_leaves, action_count) + 1).clip(1)
        return (np.arange(self.simulations) // counts[:, None]).astype(np.int32)

    @override
    def get_noise_weights(self, temperature: Temperature) -> tuple[Tensor | float, float]:
        # argmax(log N + T·g) samples in proportion to N^(1/T); the floor breaks ties at T = 0.
        scale = (self.temperature if temperature is None else temperature) + 1e-5
        return scale, self.dirichlet_fraction

    @override
    def sample_noise(self, uniform: Tensor, gamma: Tensor, generator: Generator) -> None:
        super().sample_noise(uniform, gamma, generator)
        device = generator.device if generator else None
        alpha = torch.full_like(gamma, self.dirichlet_alpha, device=device)
        gamma.copy_(torch._standard_gamma(alpha, generator))


@dataclass(frozen=True, kw_only=True)
class Gumbel(SelectionRule):
    """The rule of Gumbel MuZero: sequential halving among `candidates` sampled root actions."""

    visit_growth = 1.25

    simulations: int = inherit_field(SelectionRule, "simulations", 16)
    candidates: int = bounded_field(16, 1)
    c_visit: float = inherit_field(SearchSettings, "c_visit")
    c_scale: float = inherit_field(SearchSettings, "c_scale")
    noise_scale: float = inherit_field(SearchSettings, "noise_scale")

    @override
    def get_constants(self) -> tuple[float, float]:
        return self.c_visit, self.c_scale

    @override
    def create_visit_schedule(self, action_count: int) -> np.ndarray:
        return create_halving_schedule(min(self.candidates, action_count), self.simulations)

    @override
    def get_noise_weights(self, temperature: Temperature) -> tuple[Tensor | float, float]:
        return self.noise_scale * (1.0 if temperature is None else temperature), 0.0


def create_rule(
    settings: SearchSettings, proven_win: float, default_leaves: int = 1
) -> SelectionRule:
    """Return the selection rule that `settings.rule` names, with its parameters from `settings`.

    `default_leaves` applies if `settings.parallel_leaves` is None.
    """
    rule_class = Puct if settings.rule == "puct" else Gumbel
    values: dict[str, Any] = vars(settings) | {"proven_win": proven_win}
    values["parallel_leaves"] = settings.parallel_leaves or default_leaves
    return rule_class(**{field.name: values[field.name] for field in fields(rule_class)})


@functools.cache
def create_halving_schedule(candidates: int, simulations: int) -> np.ndarray:
    """Return the sequential halving schedule, int32 [candidates + 1, simulations].

    Entry [m, i] is the visit count that makes an action eligible at simulation i, if the root
    considers m actions.
    """
    table = np.tile(np.arange(simulations, dtype=np.int32), (candidates + 1, 1))
    for considered_count in range(2, candidates + 1):
        phase_count = math.ceil(math.log2(considered_count))
        row: list[int] = []
        remaining_count = considered_count
        visits = 0
        while len(row) < simulations:
            for _ in range(max(1, simulations // (phase_count * remaining_count))):
                row += [visits] * remaining_count
                visits += 1
            remaining_count = max(2, remaining_count // 2)
        table[considered_count] = row[:simulations]
    return table


def create_call_schedule(rule: SelectionRule, visit_schedule: np.ndarray) -> np.ndarray:
    """Divide the simulations of each row of `visit_schedule` among C calls of the model.

    C is the same for all rows, so a root with few legal actions may exceed `rule.visit_growth`. It
    never revisits an action in the call that expands it, so halving never precedes evaluation.

    Returns:
        int32 [M + 1, C + 1]. Entry [m, c] is the number of simulations in the first c calls.
    """

    def split_row(visits: np.ndarray, growth: float) -> list[int]:
        limits, ends = visits.searchsorted(visits * float(growth), "right").tolist(), [0]
        while (start := ends[-1]) < rule.simulations:
            ends.append(min(limits[start], start + rule.parallel_leaves))
        return ends

    growths = rule.visit_growth, 2, 4, rule.simulations
    width = len(split_row(visit_schedule[-1], growths[0]))
    width = max(width, *(len(split_row(visits, growths[-1])) for visits in visit_schedule))
    table = np.full((len(visit_schedule), width), rule.simulations, np.int32)
    for row, visits in zip(table, visit_schedule, strict=True):
        ends = next(x for growth in growths if len(x := split_row(visits, growth)) <= width)
        row[: len(ends)] = ends
    return table
