"""The algorithms that choose which weights are kept. Each treats one tensor at a time, and holds only its settings."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from modelzoo.device.sparsity.masks import checkerboard, kept_count, largest
from modelzoo.device.sparsity.schedules import Schedule, UpdateSchedule, ValueSchedule
from modelzoo.errors import ArgumentError, suggest

INIT_METHODS = ("random", "topk", "from_zeros", "checkerboard")
ALGORITHMS: dict[str, type["SparsityAlgorithm"]] = {}  # every subclass, by its name in lower case
BUILT_IN: dict[str, type["SparsityAlgorithm"]] = {}  # ours, which a server has too


class SparsityAlgorithm:
    """The base of all algorithms. A subclass can be named in a params file, as `algorithm`, once it is imported.

    `sparsity` is the fraction of zeros, and `init_method` says how the first mask is chosen. The methods that make
    masks get whole tensors, also under FSDP. While one runs, torch's generator is seeded from the run's seed, the
    weight's name and the step, so its draws are the same on every rank and after a resume.
    """

    def __init_subclass__(cls) -> None:
        if not cls.__name__.startswith("_") and cls.__name__ != "DynamicSparsityAlgorithm":
            name = cls.__name__.lower()
            if name not in BUILT_IN:  # a params file must mean the same whatever has been imported
                ALGORITHMS[name] = cls

    def __init__(self, sparsity: Schedule, init_method: str = "random") -> None:
        if init_method not in INIT_METHODS:
            raise ArgumentError("init_method", f"there is no such method. {suggest(str(init_method), INIT_METHODS)}")
        self.sparsity = ValueSchedule("sparsity", sparsity)
        self.init_method = init_method

    def target(self, step: int) -> float:
        """The sparsity that the masks should have after `step` steps."""
        return self.sparsity.at(0, 0)

    def updates_at(self, step: int) -> bool:
        return False

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `ArgumentError` if a weight of this shape cannot be masked."""

    def init_mask(self, p: Tensor, sparsity: float) -> Tensor:
        """The first mask of the weight `p`: a boolean tensor of its shape, true where it is kept."""
        if self.init_method == "from_zeros":
            return p != 0
        if self.init_method == "checkerboard":
            return checkerboard(p.shape, sparsity).to(p.device)
        scores = p.abs() if self.init_method == "topk" else _random_scores(p)
        return self._in_groups(lambda group: largest(group, kept_count(group.numel(), sparsity)), scores)

    def _in_groups(self, choose: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Call `choose` for each group of a weight within which it is counted and ranked. By default there is one."""
        return choose(*tensors)

    def as_params(self) -> dict[str, Any]:
        """The arguments from which the class makes this algorithm again."""
        return {"sparsity": self.sparsity.as_params(), "init_method": self.init_method}


class Static(SparsityAlgorithm):
    """One mask for the whole run."""

    def __init__(self, sparsity: float, init_method: str = "random") -> None:
        super().__init__(sparsity, init_method)
        if not self.sparsity.is_constant:
            raise ArgumentError("sparsity", "a static mask takes one number. For a schedule, set `algorithm` to gmp.")
        if sparsity == 1:
            raise ArgumentError("sparsity", "expected less than 1, which would prune every weight.")


class DynamicSparsityAlgorithm(SparsityAlgorithm):
    """The base of algorithms that change their masks. A subclass defines `update_mask`.

    `update` says after which steps, and is by default after each. If step 0 is not among them, the run starts dense.
    """

    needs_gradient: ClassVar[bool] = True  # whether `update_mask` reads `p.grad`, which costs a copy of it
    step = 0  # in `update_mask`, the steps that are done

    def __init__(
        self, sparsity: Schedule, update: Mapping[str, Any] | None = None, init_method: str = "random"
    ) -> None:
        super().__init__(sparsity, init_method)
        self.update_schedule = UpdateSchedule(update)

    def target(self, step: int) -> float:
        latest = self.update_schedule.latest(step)
        return 0.0 if latest is None else self.sparsity.at(latest, self.update_schedule.count_before(latest))

    def updates_at(self, step: int) -> bool:
        return step in self.update_schedule

    def update_mask(self, p: Tensor, mask: Tensor, sparsity: float) -> Tensor:
        """The next mask. `p` is the weight after the optimizer's step, and `p.grad` that step's unmasked gradient."""
        raise NotImplementedError(f"{type(self).__name__} must define update_mask(self, p, mask, sparsity).")

    def as_params(self) -> dict[str, Any]:
        return super().as_params() | {"update": self.update_schedule.as_params()}


class GMP(DynamicSparsityAlgorithm):
    """Gradual magnitude pruning (Zhu and Gupta, 2017): each update keeps the largest weights, as the sparsity rises."""

    needs_gradient = False

    def update_mask(self, p: Tensor, mask: Tensor, sparsity: float) -> Tensor:
        return largest(_magnitudes(p, mask), kept_count(p.numel(), sparsity))


class _DropAndGrow(DynamicSparsityAlgorithm):
    """Each update drops the smallest `drop_fraction` of the kept weights, and grows others up to the target.

    A weight that was just dropped may be grown again, and then keeps its value. A new one starts at zero.
    """

    def __init__(
        self,
        sparsity: Schedule,
        update: Mapping[str, Any] | None = None,
        init_method: str = "random",
        drop_fraction: Schedule = 0.3,
    ) -> None:
        super().__init__(sparsity, update, init_method)
        self.drop_fraction = ValueSchedule("drop_fraction", drop_fraction)

    def growth_scores(self, p: Tensor) -> Tensor:
        """A number for each position, 0 or more. Those with the largest are grown."""
        raise NotImplementedError

    def update_mask(self, p: Tensor, mask: Tensor, sparsity: float) -> Tensor:
        updates = self.update_schedule
        drops_before = updates.count_before(self.step) - updates.count_before(1)  # the first mask drops nothing
        drop_fraction = self.drop_fraction.at(self.step, drops_before)

        def drop_and_grow(magnitudes: Tensor, growth_scores: Tensor, kept: Tensor) -> Tensor:
            surviving = kept_count(int(kept.count_nonzero()), drop_fraction)
            survivors = largest(magnitudes, surviving)
            growing = kept_count(kept.numel(), sparsity) - surviving
            return survivors | largest(growth_scores.masked_fill(survivors, -1), growing)

        return self._in_groups(drop_and_grow, _magnitudes(p, mask), self.growth_scores(p), mask)

    def as_params(self) -> dict[str, Any]:
        return super().as_params() | {"drop_fraction": self.drop_fraction.as_params()}


class SET(_DropAndGrow):
    """Sparse evolutionary training (Mocanu et al., 2018): drop the smallest weights, and grow others at random."""

    needs_gradient = False

    def growth_scores(self, p: Tensor) -> Tensor:
        return _random_scores(p)


class RigL(_DropAndGrow):
    """Rigging the lottery (Evci et al., 2020): drop the smallest weights, and grow those with the largest gradient.

    `balance_out_groups` cuts the rows into that many equal runs, such as attention's heads, and gives each the same
    sparsity. `balance_in_groups` does so for the columns.
    """

    def __init__(
        self,
        sparsity: Schedule,
        update: Mapping[str, Any] | None = None,
        init_method: str = "random",
        drop_fraction: Schedule = 0.3,
        balance_in_groups: int | None = None,
        balance_out_groups: int | None = None,
    ) -> None:
        super().__init__(sparsity, update, init_method, drop_fraction)
        if balance_in_groups is not None and balance_out_groups is not None:
            raise ArgumentError("balance_in_groups", "this cannot be combined with balance_out_groups. Keep one.")
        if balance_in_groups is None:
            self._argument, self._groups, self._axis = "balance_out_groups", balance_out_groups, 0
        else:
            self._argument, self._groups, self._axis = "balance_in_groups", balance_in_groups, 1
        if self._groups is not None and (type(self._groups) is not int or self._groups < 1):
            raise ArgumentError(self._argument, f"expected a whole number above 0, got {self._groups!r:.80}.")

    def growth_scores(self, p: Tensor) -> Tensor:
        assert p.grad is not None
        return p.grad.abs()

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self._groups and (len(shape) <= self._axis or shape[self._axis] % self._groups):
            lines = "columns" if self._axis else "rows"
            raise ArgumentError(self._argument, f"{self._groups} does not divide the {lines} of {list(shape)}")

    def _in_groups(self, choose: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        groups = zip(*(tensor.chunk(self._groups or 1, self._axis) for tensor in tensors), strict=True)
        return torch.cat([choose(*group) for group in groups], self._axis)

    def as_params(self) -> dict[str, Any]:
        return super().as_params() | {self._argument: self._groups}


BUILT_IN.update(ALGORITHMS)


def _magnitudes(weight: Tensor, mask: Tensor) -> Tensor:
    """A kept weight that happens to be zero ranks above those that are pruned."""
    return torch.where(mask, weight.abs(), -1)


def _random_scores(weight: Tensor) -> Tensor:
    """Drawn on the CPU, so that a GPU makes the same masks."""
    return torch.rand(weight.shape, dtype=torch.float32, device="cpu").to(weight.device)
