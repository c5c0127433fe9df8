"""`cerebras.pytorch.sparse`: our algorithms, applied as the vendor's are."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from modelzoo.common.cstorch.missing import explain_missing
from modelzoo.common.cstorch.session import required_backend
from modelzoo.common.cstorch.twins import plain_twin
from modelzoo.common.params import load_params
from modelzoo.common.params.problems import Problems
from modelzoo.common.params.sparsity import SparsityEntry, read_sparsity
from modelzoo.common.sparsity.selection import select
from modelzoo.device.sparsity import algorithms
from modelzoo.device.sparsity.transform import UNMASKED, Sparsify
from modelzoo.device.transforms import TransformChain
from modelzoo.errors import RunError

__all__ = ["GMP", "SET", "DynamicSparsityAlgorithm", "Group", "RigL", "SparsityAlgorithm", "Static", "configure"]
__getattr__ = explain_missing(__name__, __all__)

Hook = Callable[[Any, str, Tensor], None]


class Group:
    """Algorithms by their filters. `model.apply(group)` chooses the weights, and then the optimizers keep them sparse.

    The model's `state_dict` gains a `<weight>_mask` for each. The first masks are made when an executor starts.
    """

    def __init__(self, groups: Mapping[Any, algorithms.SparsityAlgorithm] | None = None) -> None:
        self.entries: list[SparsityEntry] = []
        self.steps_at_start = 0
        self._modules: list[nn.Module] = []  # the outermost that it was applied to
        self._chain: TransformChain | None = None
        self._model_hooks: list[RemovableHandle] = []
        self._hooks: dict[str, dict[int, Hook]] = {"target": _Hooks(), "actual": _Hooks()}
        self._has_gradient_hooks = False
        self._counting_optimizer: Optimizer | None = None
        for param_filter, algorithm in (groups or {}).items():
            self.add(param_filter, algorithm)

    def add(self, param_filter: Any, algorithm: algorithms.SparsityAlgorithm) -> None:
        """A filter is a glob, or a function of a weight's name and the weight."""
        self.entries.append(SparsityEntry(algorithm, [param_filter] if isinstance(param_filter, str) else param_filter))

    def extend(self, group: "Group") -> None:
        self.entries += group.entries

    def __getitem__(self, index: int) -> algorithms.SparsityAlgorithm:
        return self.entries[index].algorithm

    def __call__(self, target: nn.Module | Optimizer) -> None:
        """`Module.apply` calls this for each submodule, and last for the module itself."""
        backend = required_backend("Sparsity")
        if backend.sparsity not in (None, self):
            raise RunError(
                "Other sparsity has been applied already. Put all the algorithms in one cstorch.sparse.Group."
            )
        backend.sparsity = self
        if isinstance(target, nn.Module) and not any(target in module.modules() for module in self._modules):
            inside = set(target.modules())
            self._modules = [*(module for module in self._modules if module not in inside), target]
            self._chain = None
            for hook in self._model_hooks:
                hook.remove()
            self._model_hooks = [
                target.register_state_dict_post_hook(lambda _, state, prefix, *rest: self._add_masks(state, prefix)),
                target.register_load_state_dict_pre_hook(self._take_masks),
            ]

    def apply(self, target: nn.Module | Optimizer) -> None:
        self(target)

    @property
    def chain(self) -> TransformChain:
        """The transform with its masks, under the weights' names in the compiled model."""
        if self._chain is None:
            entries = [entry._replace(algorithm=_as_plain(entry.algorithm)) for entry in self.entries]
            selected = select(self._applied_module, entries, torch.initial_seed(), Problems())
            parts = {self._prefix + name: own for name, own in selected.parts.items()}
            self._chain = TransformChain([replace(selected, parts=parts)])
            self._chain.steps = self.steps_at_start
        return self._chain

    @property
    def transform(self) -> Sparsify:
        (transform,) = self.chain.transforms.values()
        assert isinstance(transform, Sparsify)
        return transform

    @property
    def _applied_module(self) -> nn.Module:
        if len(self._modules) != 1:
            raise RunError(f"The sparsity is applied to {len(self._modules)} models. Call model.apply(sparsity), once.")
        return self._modules[0]

    @property
    def _prefix(self) -> str:
        paths = (
            path for path, module in required_backend("Sparsity").root.named_modules() if module is self._applied_module
        )
        if (path := next(paths, None)) is None:
            raise RunError(
                "The sparsity is applied to a model that is not compiled. Call cstorch.compile(model) first."
            )
        return f"{path}." if path else ""

    def _weights(self) -> dict[str, Tensor]:
        masked = self.transform.parts
        return {
            name: weight
            for name, weight in self._applied_module.named_parameters(self._prefix.rstrip("."))
            if name in masked
        }

    def _masks(self) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
        """For each masked weight: its name in the module, itself, and its state."""
        prefix = self._prefix
        for name, weight in self._weights().items():
            yield name.removeprefix(prefix), weight, self.chain.state.setdefault(name, {}).setdefault(Sparsify.name, {})

    def _add_masks(self, state: dict[str, Any], prefix: str) -> None:
        for name, weight, own in self._masks():
            state[f"{prefix}{name}_mask"] = own["mask"] if "mask" in own else torch.ones_like(weight, dtype=torch.bool)

    def _take_masks(self, module: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
        _, _, missing_keys, *_ = others
        for name, weight, own in self._masks():
            if (mask := state.pop(f"{prefix}{name}_mask", None)) is None:
                missing_keys.append(f"{prefix}{name}_mask")
                continue
            own["mask"] = mask.to(weight.device, torch.bool, copy=True)
            own["kept"] = [int(mask[part.rows].count_nonzero()) for part in self.transform.parts[self._prefix + name]]

    def initialize(self) -> None:
        """Make the masks that are missing, and apply all."""
        self.chain.prepare(self._weights(), None, lambda site: None)
        if not (required_backend("Sparsity").is_csx or self._has_gradient_hooks):
            self._has_gradient_hooks = True
            for name, weight in self._weights().items():
                if weight.requires_grad:
                    weight.register_hook(
                        lambda gradient, name=name, weight=weight: self._masked(name, weight, gradient)
                    )

    def _masked(self, name: str, weight: Tensor, gradient: Tensor) -> Tensor:
        return self.chain.gradient_for_host(name, weight, gradient.clone(), None)

    def step_eagerly(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        """Run an optimizer's step between the transform's hooks. Of several optimizers, the first one counts the steps."""
        owned = {weight for group in optimizer.param_groups for weight in group["params"]}
        weights = {
            name: weight for name, weight in self._weights().items() if weight in owned and weight.grad is not None
        }
        self._counting_optimizer = self._counting_optimizer or (optimizer if weights else None)
        if optimizer is not self._counting_optimizer and weights:
            raise RunError("Two optimizers train sparse weights. Give all of those to one, in groups of its own.")
        self.chain.before_step(weights, optimizer)
        result = step()
        self.chain.after_step(weights, optimizer)
        self.chain.steps += bool(weights)
        return result

    def forget_gradients(self) -> None:
        for states in self._chain.state.values() if self._chain else ():
            states[Sparsify.name].pop(UNMASKED, None)

    def state_dict(self) -> list[dict[str, Any]]:
        steps = self._chain.steps if self._chain else self.steps_at_start
        return [
            {"step": torch.tensor(steps), "sparsity": {}}
            if isinstance(one.algorithm, algorithms.DynamicSparsityAlgorithm)
            else {}
            for one in self.entries
        ]

    def load_state_dict(self, state: list[dict[str, Any]] | dict[str, Any]) -> None:
        self.steps_at_start = max(
            (int(one.get("step", 0)) for one in (state if isinstance(state, list) else [state])), default=0
        )
        if self._chain:
            self._chain.steps = self.steps_at_start

    def register_target_sparsity_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(algorithm, name, value)` is called for each weight after each step."""
        return self._register("target", hook)

    def register_computed_sparsity_hook(self, hook: Hook) -> RemovableHandle:
        return self._register("actual", hook)

    def _register(self, kind: str, hook: Hook) -> RemovableHandle:
        handle = RemovableHandle(self._hooks[kind])
        self._hooks[kind][handle.id] = hook
        return handle

    def call_hooks(self, statistics: Callable[[], dict[str, float]]) -> None:
        scalars = statistics() if any(self._hooks.values()) else {}
        for kind, hooks in self._hooks.items():
            for hook in hooks.values():
                for name, (part, *_) in self.transform.parts.items():
                    hook(self[part.algorithm], name, torch.tensor(scalars[f"sparsity/{name}/{kind}"]))

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_manual_updates(name, value)
        super().__setattr__(name, value)


class _Hooks(dict[int, Hook]):
    """A `RemovableHandle` refers to its dict weakly, which a plain one does not allow."""


def _refuse_manual_updates(name: str, value: Any) -> None:
    if name == "autoupdate" and not value:
        raise RunError(
            "autoupdate = False is not available in modelzoo. Say when to update with update={'steps': [...]}."
        )


class _Applicable:
    """A bare algorithm is a group of one, which takes every parameter."""

    def _group(self) -> Group:
        if "_own_group" not in vars(self):
            assert isinstance(self, algorithms.SparsityAlgorithm)
            self._own_group = Group({lambda name, weight: True: self})
        return self._own_group

    def __call__(self, target: nn.Module | Optimizer) -> None:
        self._group()(target)

    def apply(self, target: nn.Module | Optimizer) -> None:
        self._group()(target)

    def initialize(self) -> None:
        self._group().initialize()

    def state_dict(self) -> dict[str, Any]:
        return self._group().state_dict()[0]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._group().load_state_dict(state)

    def register_target_sparsity_hook(self, hook: Hook) -> RemovableHandle:
        return self._group().register_target_sparsity_hook(hook)

    def register_computed_sparsity_hook(self, hook: Hook) -> RemovableHandle:
        return self._group().register_computed_sparsity_hook(hook)

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_manual_updates(name, value)
        super().__setattr__(name, value)


class SparsityAlgorithm(_Applicable, algorithms.SparsityAlgorithm):
    """The base of algorithms."""


class DynamicSparsityAlgorithm(_Applicable, algorithms.DynamicSparsityAlgorithm):
    """The base of algorithms that define `update_mask(p, mask, sparsity)`."""


class Static(_Applicable, algorithms.Static):
    """One mask for the whole run."""


class GMP(_Applicable, algorithms.GMP):
    """Gradual magnitude pruning."""


class SET(_Applicable, algorithms.SET):
    """Drops the smallest weights, and grows others at random."""


class RigL(_Applicable, algorithms.RigL):
    """Drops the smallest weights, and grows those with the largest gradient."""


def _as_plain(algorithm: algorithms.SparsityAlgorithm) -> algorithms.SparsityAlgorithm:
    kind = type(algorithm)
    return plain_twin(algorithm, kind.__bases__[1]) if kind in (Static, GMP, SET, RigL) else algorithm


def configure(config: Any) -> Group:
    """From what a params file has under `sparsity`."""
    params, group = load_params({"sparsity": config}), Group()
    group.entries += read_sparsity(params.get("sparsity"), params.problems)
    params.problems.raise_errors()
    return group
