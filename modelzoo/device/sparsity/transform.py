"""Keeping weights sparse through each update."""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from modelzoo.device.shards import gathered, local_shard, sharded_like
from modelzoo.device.sparsity.algorithms import BUILT_IN, DynamicSparsityAlgorithm, SparsityAlgorithm
from modelzoo.device.sparsity.masks import zero_outside
from modelzoo.device.transforms import Site, State, UpdateTransform, register_transform
from modelzoo.errors import RunError

# The key of a step's whole gradient, until the mask is updated. It is in a list, which no store gives a lasting place.
UNMASKED = "unmasked"
STEPS_SAMPLED = 200  # to judge a schedule over a whole run
NO_MASK_YET = None  # in `kept`, for a part whose first mask is still to be made


class Part(NamedTuple):
    """Rows of a weight that are masked as one tensor: all of them, or the q, k or v of a fused projection."""

    start: int
    stop: int
    size: int  # in elements
    algorithm: int  # its place among the transform's

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


@register_transform
@dataclass(frozen=True)
class Sparsify(UpdateTransform):
    """Holds pruned weights, their gradients and their optimizer state at zero, and updates the masks when that is due.

    There is no dense copy of a weight. Its state is `mask`, of its shape, and `kept`, the count of true in each part.
    Put this before any transform that edits gradients.
    """

    name = "sparsity"
    algorithms: Sequence[SparsityAlgorithm]
    parts: Mapping[str, Sequence[Part]]  # by the weight's name
    seed: int = 0

    def weight_names(self) -> Collection[str]:
        return self.parts.keys()

    def prepare(self, site: Site) -> None:
        """Make the first mask of each part that has none."""
        parts, state = self.parts[site.name], site.state
        if "mask" in state and state["mask"].shape != site.weight.shape:
            raise RunError(f"{site.name} has changed its shape, and its mask has not. Leave it out of param_filter.")
        counts = state.get("kept", [NO_MASK_YET] * len(parts))
        if NO_MASK_YET in counts:
            weight = gathered(site.weight)
            mask = gathered(state["mask"]) if "mask" in state else torch.ones_like(weight, dtype=torch.bool)
            for part in (part for part, count in zip(parts, counts, strict=True) if count is NO_MASK_YET):
                algorithm = self.algorithms[part.algorithm]
                if (
                    isinstance(algorithm, DynamicSparsityAlgorithm)
                    and algorithm.update_schedule.latest(site.step) is None
                ):
                    continue  # it starts dense
                with self._seeded(site, part, site.step):
                    first = algorithm.init_mask(weight[part.rows].clone(), algorithm.target(site.step))
                mask[part.rows] = _checked(first, weight[part.rows], algorithm, "init_mask")
            self._set_mask(site, mask)
        self._zero_pruned(site)

    def gradient_for_norm(self, site: Site, gradient: Tensor) -> Tensor:
        masked = gradient.clone() if self._needs_gradient(site) else gradient
        zero_outside(local_shard(site.state["mask"]), [masked])
        return masked

    def gradient_for_host(self, site: Site, gradient: Tensor) -> Tensor:
        if self._needs_gradient(site):
            earlier = site.state.get(UNMASKED)
            site.state[UNMASKED] = [gradient + earlier[0] if earlier else gradient.clone()]
        zero_outside(local_shard(site.state["mask"]), [local_shard(gradient)])
        return gradient

    def before_step(self, site: Site) -> None:
        if self._needs_gradient(site) and UNMASKED not in site.state:
            site.state[UNMASKED] = [site.gradient.clone()]
        zero_outside(local_shard(site.state["mask"]), [local_shard(site.gradient)])

    def after_step(self, site: Site) -> None:
        self._zero_pruned(site)
        if due := self._due(site):
            self._update_mask(site, due)
            self._zero_pruned(site)

    def _due(self, site: Site) -> list[tuple[Part, DynamicSparsityAlgorithm]]:
        """The parts whose masks are updated when this step is done."""
        return [
            (part, algorithm)
            for part in self.parts[site.name]
            if isinstance(algorithm := self.algorithms[part.algorithm], DynamicSparsityAlgorithm)
            and algorithm.updates_at(site.step + 1)
        ]

    def _needs_gradient(self, site: Site) -> bool:
        return any(algorithm.needs_gradient for _, algorithm in self._due(site))

    def _update_mask(self, site: Site, due: list[tuple[Part, DynamicSparsityAlgorithm]]) -> None:
        """Every rank works out the whole mask, from the same weights and gradients, and keeps its own shard."""
        weight, mask, step = gathered(site.weight), gathered(site.state["mask"]), site.step + 1
        gradient = gathered(*site.state.pop(UNMASKED)) if UNMASKED in site.state else None
        for part, algorithm in due:
            p = weight[part.rows].clone()
            p.grad = None if gradient is None else gradient[part.rows]
            algorithm.step = step
            with self._seeded(site, part, step):
                new = algorithm.update_mask(p, mask[part.rows].clone(), algorithm.target(step))
            mask[part.rows] = _checked(new, p, algorithm, "update_mask")
        self._set_mask(site, mask)

    def _set_mask(self, site: Site, mask: Tensor) -> None:
        site.state["kept"] = [int(mask[part.rows].count_nonzero()) for part in self.parts[site.name]]
        if site.state.get("mask") is not mask:
            site.state["mask"] = sharded_like(site.weight, mask)

    def _zero_pruned(self, site: Site) -> None:
        weight = site.weight
        states = [one for one in site.optimizer_state.values() if isinstance(one, Tensor) and one.shape == weight.shape]
        zero_outside(local_shard(site.state["mask"]), [local_shard(one).detach() for one in (weight, *states)])

    @contextmanager
    def _seeded(self, site: Site, part: Part, step: int) -> Iterator[None]:
        """The draws need no state, and leave the run's own, such as dropout's, as they would be without sparsity."""
        seed = zlib.crc32(f"{self.seed} {site.name} {part.start} {step}".encode())
        gpus = [site.weight.device] if site.weight.is_cuda else []
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            yield

    def statistics(self, states: Mapping[str, State], step: int) -> dict[str, float]:
        """The target and the actual share of pruned weights: among all that are masked, and in each weight."""
        targets = [algorithm.target(step) for algorithm in self.algorithms]
        sizes = {name: sum(part.size for part in parts) for name, parts in self.parts.items()}
        pruned: dict[str, Mapping[str, float]] = {
            "target": {
                name: sum(part.size * targets[part.algorithm] for part in parts) for name, parts in self.parts.items()
            },
            "actual": {name: size - sum(states[name]["kept"]) for name, size in sizes.items()},
        }
        scalars = {}
        for kind, counts in pruned.items():
            scalars[f"sparsity/{kind}"] = sum(counts.values()) / sum(sizes.values())
            scalars |= {f"sparsity/{name}/{kind}": counts[name] / size for name, size in sizes.items()}
        return scalars

    def shares(self, model: nn.Module, sparsities: Sequence[float]) -> dict[str, float]:
        """The share of each masked weight that is pruned, given a sparsity for each algorithm."""
        weights = dict(model.named_parameters())
        return {
            name: sum(part.size * sparsities[part.algorithm] for part in parts) / weights[name].numel()
            for name, parts in self.parts.items()
        }

    def mean_shares(self, model: nn.Module, steps: int | None) -> dict[str, float]:
        """The same on average over a run of so many steps, for the compiler."""
        sampled = sampled_steps(0, (steps or 1) - 1)
        return self.shares(model, [fmean(map(algorithm.target, sampled)) for algorithm in self.algorithms])

    def own_code(self) -> str | None:
        own = (type(algorithm) for algorithm in self.algorithms if type(algorithm) not in BUILT_IN.values())
        return next((f"The sparsity algorithm {kind.__name__}" for kind in own), None)

    def arguments(self) -> dict[str, Any]:
        return {
            "algorithms": [[type(algorithm).__name__.lower(), algorithm.as_params()] for algorithm in self.algorithms],
            "parts": {name: [list(part) for part in parts] for name, parts in self.parts.items()},
            "seed": self.seed,
        }

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        algorithms = [BUILT_IN[name](**settings) for name, settings in arguments["algorithms"]]
        parts = {name: [Part(*part) for part in own] for name, own in arguments["parts"].items()}
        return cls(algorithms, parts, arguments["seed"])


def sampled_steps(first: int, last: int) -> list[int]:
    return sorted({first + (last - first) * number // STEPS_SAMPLED for number in range(STEPS_SAMPLED + 1)})


def _checked(mask: object, weight: Tensor, algorithm: SparsityAlgorithm, method: str) -> Tensor:
    """Assigning it would broadcast another shape, and turn any score into true."""
    if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == weight.shape:
        return mask
    found = f"{mask.dtype} of shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"{mask!r:.40}"
    raise RunError(
        f"{type(algorithm).__name__}.{method} must return a boolean tensor of the weight's shape, "
        f"{list(weight.shape)}, and returned {found}."
    )
