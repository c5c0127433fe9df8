"""A sparse run: the masks that it starts from, those that it saves, and what it says of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.checkpoints.conversion import Converted
from modelzoo.common.checkpoints.masks import STATE, StoredMasks, as_stored, masks_of
from modelzoo.common.checkpoints.weights import some
from modelzoo.common.trainer.run import Run
from modelzoo.console import log
from modelzoo.device import Stepper
from modelzoo.device.sparsity.transform import NO_MASK_YET, Part, Sparsify, sampled_steps
from modelzoo.errors import InputError

OFF_TARGET = 0.02  # a mask that is further than this from the params' sparsity is warned of


class SparseTraining:
    """Gives a stepper's `Sparsify` the masks that come with the run's weights. It makes any others itself."""

    def __init__(self, run: Run, stepper: Stepper, source: Checkpoint | Converted | None, last_step: int) -> None:
        assert run.sparsity is not None
        self.run, self.stepper, self.transform = run, stepper, run.sparsity
        self._has_said_off_target = False
        if isinstance(source, Checkpoint) and (run.start.resumed or STATE in run.start.states):
            stepper.transforms.steps = source.state(STATE, "steps") or 0
        self._announce(last_step - run.start.step)
        if source is not None:
            self._take_masks(masks_of(source), source)

    def state_dict(self) -> dict[str, Any]:
        chain = self.stepper.transforms
        return as_stored(self.transform, chain.state_dict()[Sparsify.name], chain.steps, self.run.device.weights.read)

    def _announce(self, steps_left: int) -> None:
        size = sum(part.size for parts in self.transform.parts.values() for part in parts)
        total = sum(weight.numel() for weight in self.run.model.parameters())
        kinds = " and ".join(dict.fromkeys(type(algorithm).__name__ for algorithm in self.transform.algorithms))
        log.info("%s", f"Sparsity: {kinds} on {size:,} of the {total:,} parameters, in {some(self.transform.parts)}.")
        if self.run.spec.lora:
            log.warning("LoRA's update is dense, so merging an adapter into a masked weight fills its zeros in.")

        first = self.stepper.transforms.steps
        for algorithm in self.transform.algorithms:
            targets = {step: algorithm.target(step) for step in sampled_steps(first, first + steps_left)}
            most = max(targets, key=targets.__getitem__)
            if targets[most] == 1:
                log.warning("The sparsity reaches 1 by step %d, which prunes every weight. Set update.stop.", most)
            elif targets[most] == 0:
                log.warning("The sparsity of %s stays 0 in this run. Check its schedule.", type(algorithm).__name__)

    def _take_masks(self, stored: StoredMasks, source: Checkpoint | Converted) -> None:
        shapes, weights = source.shapes, dict(self.run.model.named_parameters())
        kept_by_name = {}
        for name, parts in self.transform.parts.items():
            if shapes.get(name) == weights[name].shape:  # or else the weight is new, or has been resized
                kept_by_name[name] = self._take_mask(name, parts, stored)
        self._warn_of_first_masks(kept_by_name, source)

    def _take_mask(self, name: str, parts: Sequence[Part], stored: StoredMasks) -> list[int | None]:
        """Returns how many weights each part keeps."""
        kept: list[int | None] = [NO_MASK_YET] * len(parts)
        if name not in stored.rows:
            return kept
        old = stored.read(name)
        mask = torch.ones_like(old)
        for place, part in enumerate(parts):
            if (part.start, part.stop) in stored.rows[name]:
                mask[part.rows] = old[part.rows]
                kept[place] = int(mask[part.rows].count_nonzero())
        self.stepper.transforms.load_state(Sparsify.name, name, {"mask": mask, "kept": kept})
        return kept

    def _warn_of_first_masks(self, kept_by_name: dict[str, list[int | None]], source: Checkpoint | Converted) -> None:
        off_target, prunes_blindly = [], False
        for name, counts in kept_by_name.items():
            for part, kept in zip(self.transform.parts[name], counts, strict=True):
                algorithm = self.transform.algorithms[part.algorithm]
                target = algorithm.target(self.stepper.transforms.steps)
                if kept is NO_MASK_YET:
                    prunes_blindly |= algorithm.init_method in ("random", "checkerboard") and target > 0
                elif abs(1 - kept / part.size - target) > OFF_TARGET + 1 / part.size:
                    off_target.append(name)
        if prunes_blindly:
            log.warning(
                "The first masks prune %s without regard to its trained values. To keep the largest weights, set "
                "sparsity.init_method to topk; to keep its zeros, to from_zeros.",
                source.path,
            )
        if off_target and not self._goes_on_unchanged():
            self._has_said_off_target = True
            log.warning(
                "The masks of %s are kept until an update, though their sparsity is not the params' (%s). To prune "
                "afresh, start a new run, in another --model_dir, from a copy without masks: "
                "modelzoo convert %s plain.mdl. To carry a schedule on, add `sparsity` to --load_checkpoint_states.",
                source.path,
                some(dict.fromkeys(off_target)),
                source.path,
            )

    def check_actual(self, statistics: Mapping[str, float]) -> None:
        """Say once if a weight's sparsity is not what the params would suggest."""
        if self._has_said_off_target:
            return
        for name, parts in self.transform.parts.items():
            target, actual = (statistics[f"sparsity/{name}/{kind}"] for kind in ("target", "actual"))
            if abs(actual - target) > OFF_TARGET + 1 / min(part.size for part in parts):
                self._has_said_off_target = True
                log.warning(
                    "%s",
                    f"{name} is {actual:.0%} sparse, and its target is {target:.0%}. from_zeros takes no notice of the "
                    "target, and an update of set or rigl prunes no more than its drop_fraction.",
                )
                return

    def _goes_on_unchanged(self) -> bool:
        resumed = self.run.start.resumed
        return bool(resumed and resumed.params.get("sparsity") == self.run.spec.resolved["sparsity"])


def check_stored_masks(run: Run, source: Checkpoint | Converted | None) -> None:
    """A resumed run must mask the same weights. A new one may mask others, or none."""
    stored = masks_of(source).rows if source else {}
    parts = run.sparsity.parts if run.sparsity else {}
    wanted = {name: [(part.start, part.stop) for part in own] for name, own in parts.items()}
    if source is None or stored == wanted:
        return
    freed = [name for name, rows in stored.items() if set(rows) - set(wanted.get(name, ()))]
    if run.start.resumed and not run.spec.config.disable_strict_checkpoint_loading:
        masked = [name for name in wanted if wanted[name] != stored.get(name)]
        difference = (
            f"has masks for {some(freed)}, and the params have none"
            if freed
            else (f"has no masks for {some(masked)}, and the params ask for them")
        )
        raise InputError(
            f"{source.path} {difference}. To carry that run on, give it the `sparsity` that it had. To start a new run "
            "from its weights, pass it as --checkpoint_path with --load_checkpoint_states model, in another --model_dir. "
            "To mask other weights from this step on, pass --disable_strict_checkpoint_loading."
        )
    if freed:
        log.info(
            "The masks of %s are left out, so its zeros are free to train unless they are frozen: %s.",
            source.path,
            some(freed),
        )
