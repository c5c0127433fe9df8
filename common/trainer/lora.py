"""A run with LoRA: which weights it trains beside the adapters, and which its checkpoints may leave to the base."""

from collections.abc import Collection
from pathlib import Path

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.checkpoints.base import Base, WithBase
from modelzoo.common.checkpoints.conversion import Converted
from modelzoo.common.checkpoints.file import description_of
from modelzoo.common.checkpoints.weights import some
from modelzoo.common.mdl_file import checkpoints_in
from modelzoo.common.pytorch.lora import adapters_of, is_adapter_weight
from modelzoo.common.trainer.run_spec import RunSpec
from modelzoo.common.trainer.saving import protect_from_pruning
from modelzoo.console import log
from modelzoo.device import Device
from modelzoo.errors import count


class LoraTraining:
    """Made once the weights are loaded, from their `source` and the names of those that it did not give as they are.

    Those are a new head, or a table that has grown. Frozen they would stay untrained, so they are trained whole.
    """

    def __init__(
        self, spec: RunSpec, device: Device, source: Checkpoint | Converted | None, new: Collection[str]
    ) -> None:
        self.spec, self.device = spec, device
        earlier = source.state("run", "lora", "trained_whole") if isinstance(source, Checkpoint) else None
        wanted = {*new, *(earlier or ())}
        weights = dict(device.model.named_parameters(remove_duplicate=False))
        self.trained_whole = [name for name in weights if name in wanted and not is_adapter_weight(name)]
        for name in self.trained_whole:
            weights[name].requires_grad = weights[name].is_floating_point()
        self._announce(has_source=source is not None)
        self.base = self._base(source, new) if source else None

    def state_dict(self) -> dict[str, object]:
        is_inherited = bool(self.spec.inheritance and self.spec.inheritance.gives_lora)
        return {"trained_whole": self.trained_whole, "is_inherited": is_inherited}

    def _announce(self, has_source: bool) -> None:
        model = self.device.model
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        whole = f", and these new weights whole: {some(self.trained_whole)}" if self.trained_whole else ""
        log.info("LoRA trains %s: %s%s.", count(trained, "parameter"), count(len(adapters_of(model)), "adapter"), whole)
        if not has_source:
            log.warning(
                "LoRA freezes the weights that the model is built with, which are usually random, and each checkpoint "
                "holds them all. To fine-tune a trained model, pass it as --checkpoint_path with --load_checkpoint_states model."
            )

    def _base(self, source: Checkpoint | Converted, new: Collection[str]) -> Base | None:
        """None if the frozen weights cannot be relied on to stay anywhere else, so that each checkpoint is whole."""
        if isinstance(source, WithBase):  # not that checkpoint, so that there is never a chain of them
            return Base.of(source.base, source.fingerprint_of_base) if self._will_stay(source.base) else None
        continues_whole = isinstance(source, Checkpoint) and source.state("run", "lora") is not None
        if continues_whole or not self._will_stay(source):
            return None
        # From the source, since the model may hold something else: a weight of another type, or one that it has adjusted.
        available, fingerprint = source.shapes, {}
        for name, weight in self.device.model.named_parameters(remove_duplicate=False):
            if name in available and name not in new and not weight.requires_grad:
                fingerprint[name] = description_of(source.weight(name).to(weight.dtype))
        return Base.of(source, fingerprint)

    def _will_stay(self, source: Checkpoint | Converted) -> bool:
        """A checkpoint of another run could be deleted by that run's `max_checkpoints`, unless it can be marked."""
        path = Path(source.path).resolve()
        if not isinstance(source, Checkpoint) or path not in checkpoints_in(path.parent):
            return True
        ranks = self.device.ranks
        reason = f"is the base of the LoRA run in {self.spec.model_dir.resolve()}"
        is_marked = ranks.max(int(ranks.leads and protect_from_pruning(path, reason)))
        pruning_keys = ("max_checkpoints", "keep_best", "early_stopping_patience")
        if is_marked or not any(map(source.params.get("runconfig", {}).get, pruning_keys)):
            return True
        log.warning(
            "%s may be pruned by its run, and its folder cannot be written to prevent that, so each checkpoint holds "
            "the whole model. For small ones, start from a copy of that file.",
            source.path,
        )
        return False
