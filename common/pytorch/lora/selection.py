"""Which sites `target_modules` selects: by name as in peft, or by class as in the Cerebras Model Zoo."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from modelzoo.common.params.lora import LoraConfig
from modelzoo.common.pytorch.layers import FeedForwardNetwork, TransformerDecoderLayer, TransformerEncoderLayer
from modelzoo.common.pytorch.lora.sites import Attention, Site, joined, sites_of
from modelzoo.errors import InputError, nearest

# By a glob over layers' paths: the classes that the vendor's model has on the way to those layers, and ours lacks.
VendorClasses = Mapping[str, Sequence[str]]

ALL_LINEAR = "all-linear"  # peft's word for every linear layer but the vocabulary's

_Block = TransformerEncoderLayer | TransformerDecoderLayer | nn.TransformerEncoderLayer | nn.TransformerDecoderLayer
# The names that Llama has made usual, for the layers of torch's transformer blocks.
_FEED_FORWARD_NAMES = {"linear1": "up_proj", "linear_gate": "gate_proj", "linear2": "down_proj"}


def has_name(path: str, name: str) -> bool:
    """Whether `name` ends this path, or that of a module above it."""
    return f".{name}." in f".{path}."


class Selector:
    """A model's sites, each with all the names and classes that it answers to."""

    def __init__(self, model: nn.Module, vendor_classes: VendorClasses) -> None:
        self.sites = {site.path: site for site in sites_of(model)}
        self._paths = {path: {path} for path in self.sites}
        self._classes: dict[str, set[str]] = {}
        layers = {site.owner: path for path, site in self.sites.items() if site.kind != "projection"}
        for path, module in model.named_modules(remove_duplicate=False):
            if module in layers:  # one that the model holds twice answers to both paths
                self._paths[layers[module]].add(path)
        for path, site in self.sites.items():
            self._describe(model, site)
            self._classes[path].update(*(names for glob, names in vendor_classes.items() if fnmatchcase(path, glob)))

    def _describe(self, model: nn.Module, site: Site) -> None:
        parts = site.owner_path.split(".")
        lineage = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
        classes = self._classes[site.path] = {type(module).__name__ for module in lineage}
        if site.kind in ("linear", "head", "projection"):
            classes.add("Linear")
        parent, parent_path = lineage[-2], site.path.rpartition(".")[0]
        if isinstance(parent, Attention) and site.name == "out_proj":
            self._paths[site.path].add(joined(parent_path, "o_proj"))
        if isinstance(parent, _Block) and site.name in _FEED_FORWARD_NAMES:
            self._paths[site.path].add(joined(parent_path, _FEED_FORWARD_NAMES[site.name]))
            classes.add("FeedForwardNetwork")
        if "FeedForwardNetwork" in classes or any(isinstance(module, FeedForwardNetwork) for module in lineage):
            classes.add("SingleFeedForwardLayer")

    def select(self, config: LoraConfig) -> list[Site]:
        targets = config.target_modules or []
        sites = [site for site in self.sites.values() if site.kind != "other" or (config.fan_in_fan_out and targets)]
        if self.are_names(targets):
            return [site for site in sites if any(self._is_called(site, name) for name in targets)]
        sites = [site for site in sites if self._classes[site.path].issuperset(targets)]
        # The vendor adapts no convolution, so they are taken only where it would find nothing.
        return [site for site in sites if site.kind != "convolution"] or sites

    def unknown(self, config: LoraConfig) -> list[str]:
        """The targets that are neither a name nor a class here."""
        return [name for name in config.target_modules or () if not (self._is_name(name) or self._is_class(name))]

    def advice(self, targets: Iterable[str]) -> str:
        """What there is to choose from."""
        usable = [site.path for site in self.sites.values() if site.kind != "other" and not site.obstacle]
        if not usable:
            return "The model has no linear layer, embedding, attention layer or convolution that LoRA can adapt."
        names = dict.fromkeys(_short_name(other) for path in usable for other in sorted(self._paths[path]))
        classes = sorted({name for path in usable for name in self._classes[path] if not name.startswith("_")})
        match = next(filter(None, (nearest(target, {*names, *classes} - {target}) for target in targets)), None)
        return (
            f"{f'Did you mean {match!r}? ' if match else ''}Give names, of which one must match: {', '.join(names)}. "
            f"Or give classes, which must all be on the way to a layer: {', '.join(classes)}."
        )

    def are_names(self, targets: Sequence[str]) -> bool:
        names = [target for target in targets if self._is_name(target)]
        classes = [target for target in targets if target not in names and self._is_class(target)]
        if names and classes:
            raise InputError(
                f"model.lora_params.target_modules mixes the name {names[0]} with the class {classes[0]}. "
                "Give only names or only classes, or make lora_params a list with a mapping for each."
            )
        return bool(names)

    def _is_called(self, site: Site, name: str) -> bool:
        if name == ALL_LINEAR:
            return site.kind in ("linear", "projection")
        return any(has_name(path, name) for path in self._paths[site.path])

    def _is_name(self, target: str) -> bool:
        return any(self._is_called(site, target) for site in self.sites.values())

    def _is_class(self, target: str) -> bool:
        return any(target in classes for classes in self._classes.values())


def _short_name(path: str) -> str:
    """The last part of a path that is no index."""
    return re.sub(r"(\.\d+)+$", "", path).rpartition(".")[2]
