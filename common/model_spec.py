"""What a model offers the harness, declared. This is the one place that looks for it in a user's code."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from modelzoo.common.checkpoints.conversion import Architecture, Conversion
from modelzoo.common.data.info import DataInfo
from modelzoo.common.params import Params, Section
from modelzoo.common.pytorch.generation import NextLogits
from modelzoo.common.pytorch.lora import VendorClasses
from modelzoo.common.pytorch.optim.groups import RateGroups
from modelzoo.errors import InputError

ModelFn = Callable[[Params], nn.Module]
DataFn = Callable[[Params], Iterable[Any] | None]
DefaultsFn = Callable[[Params], Mapping[str, Any] | None]
LossCount = Callable[[Any], Tensor | int | tuple[Tensor | int, ...] | None]


def schema_of(function: object) -> type[Section] | None:
    """The section that `@reads` has attached. It is not inherited, since a subclass may well have keys of its own."""
    return getattr(function, "__dict__", {}).get("params_schema")


@dataclass(frozen=True)
class DataSpec:
    """A loader function, and the type of its section if it declares one."""

    load: DataFn
    config: type[Section] | None


@dataclass(frozen=True)
class ModelSpec:
    """A model folder, or the callables given to `run`, as far as they are known before anything is built."""

    model_fn: ModelFn
    config: type[Section] | None  # of the `model` section
    conversion: Conversion | None  # to and from other formats
    train_data: DataSpec | None
    eval_data: DataSpec | None
    default_params: DefaultsFn | None

    @classmethod
    def of(
        cls,
        model_fn: ModelFn,
        train_data_fn: DataFn | None = None,
        eval_data_fn: DataFn | None = None,
        default_params_fn: DefaultsFn | None = None,
    ) -> "ModelSpec":
        return cls(
            model_fn=model_fn,
            config=schema_of(model_fn),
            conversion=getattr(model_fn, "conversion", None),
            train_data=DataSpec(train_data_fn, schema_of(train_data_fn)) if train_data_fn else None,
            eval_data=DataSpec(eval_data_fn, schema_of(eval_data_fn)) if eval_data_fn else None,
            default_params=default_params_fn,
        )

    @property
    def architecture(self) -> Architecture | None:
        return self.conversion.architecture if self.conversion else None

    @property
    def class_name(self) -> str | None:
        """Of the model, if that can be told without building it."""
        return self.model_fn.__name__ if isinstance(self.model_fn, type) else None

    def build(self, params: Params) -> nn.Module:
        model = self.model_fn(params.for_section("model"))
        if not isinstance(model, nn.Module):
            raise InputError(f"model_fn must return a torch.nn.Module, not {type(model).__name__}.")
        return model


@dataclass(frozen=True)
class ModelOffer:
    """The optional attributes of a built model, beside `forward(batch)`. docs/architecture.md explains each."""

    config: Section | None
    conversion: Conversion | None
    head_prefixes: tuple[str, ...]  # of the weights that belong to one task
    rate_groups: RateGroups
    vendor_classes: VendorClasses
    loss_count: LossCount | None
    use_data: Callable[[DataInfo], None] | None
    predict: Callable[[Any], Any] | None
    decoding: Callable[..., NextLogits] | None

    @classmethod
    def of(cls, model: nn.Module) -> "ModelOffer":
        def method(name: str) -> Any:
            found = getattr(model, name, None)
            return found if callable(found) else None

        config = getattr(model, "config", None)
        return cls(
            config=config if isinstance(config, Section) else None,
            conversion=getattr(model, "conversion", None),
            head_prefixes=tuple(getattr(model, "head_prefixes", ())),
            rate_groups=RateGroups(getattr(model, "lr_groups", {}), getattr(model, "lr_factors", {})),
            vendor_classes=getattr(model, "vendor_classes", {}),
            loss_count=method("loss_count"),
            use_data=method("use_data"),
            predict=method("predict"),
            decoding=method("decoding"),
        )
