"""What a resumed run needs beyond its variables: its place in the data, and its loss scale.

Both are kept beside the checkpoint and not in it, so that a checkpoint stays what any TensorFlow program expects.
"""

import json
from pathlib import Path
from typing import Any

from modelzoo.console import log
from modelzoo.device.loss_scale import LossScale
from modelzoo.errors import InputError
from modelzoo.estimator import tf_internals
from modelzoo.estimator.building import Built
from modelzoo.estimator.framework import tf, v1
from modelzoo.files import write_json

FOLDER = "resume"
_IGNORE_EXTERNAL_STATE = 1  # such as a Python function's, which is no reason to give up the place


class ResumeState(v1.train.CheckpointSaverListener):
    """For `model.ckpt-N`, keeps `resume/model.ckpt-N.json`, and the iterator's state in TensorFlow's format beside it.

    They are written before their checkpoint, so a run that is killed never leaves a checkpoint without them.
    """

    def __init__(self, built: Built, model_dir: Path, loss_scale: LossScale | None, has_workers: bool) -> None:
        """Make this in the graph."""
        self.built, self.model_dir, self.loss_scale = built, model_dir, loss_scale
        self.folder = model_dir / FOLDER
        self._prefix = v1.placeholder(tf.string, ())
        iterator = tf_internals.iterator_resource(built.iterator)
        entry = {"prefix": self._prefix, "tensor_names": ["iterator"], "shape_and_slices": [""]}
        state = tf.raw_ops.SerializeIterator(resource_handle=iterator, external_state_policy=_IGNORE_EXTERNAL_STATE)
        self._save = tf.raw_ops.SaveV2(**entry, tensors=[state])
        (stored,) = tf.raw_ops.RestoreV2(**entry, dtypes=[tf.variant])
        self._restore = tf.raw_ops.DeserializeIterator(resource_handle=iterator, serialized=stored)
        self._has_next = built.iterator.get_next_as_optional().has_value()
        self._fingerprint = _Fingerprint(built.dataset)
        self._has_workers, self._has_warned = has_workers, False
        self._resumed_from: str | None = None
        self._in_earlier_pass = False

    def before_save(self, session: Any, global_step_value: int) -> None:
        name = f"model.ckpt-{global_step_value}"
        if name == self._resumed_from:  # a session saves as it opens, and a mistaken launch must not lose the place
            return
        self.folder.mkdir(exist_ok=True)
        fields: dict[str, Any] = {"loss_scale": self.loss_scale.state_dict() if self.loss_scale else {}}
        fields |= self._save_place(session, name)
        if "why_unsaved" in fields and not self._has_warned:
            self._has_warned = True
            log.warning(
                "tf.data cannot save this run's place in its input, so a resumed run starts that again. %s",
                fields["why_unsaved"],
            )
        write_json(self.folder / f"{name}.json", fields)

    def _save_place(self, session: Any, name: str) -> dict[str, Any]:
        """Returns the fingerprint of the data, or why its place is not saved."""
        if self._has_workers:  # the chief's own iterator can be saved once it has ended, but it is not their place
            return {"why_unsaved": "The run has input workers."}
        try:
            session.run(self._save, {self._prefix: str(self.folder / f"{name}.input")})
            return {"dataset": self._fingerprint.of(session)}
        except tf.errors.OpError as error:
            return {"why_unsaved": _cause(error)}

    def after_save(self, session: Any, global_step_value: int) -> None:
        for path in self.folder.glob("model.ckpt-*"):
            step = path.name.split(".")[1].removeprefix("ckpt-")
            if not (self.model_dir / f"model.ckpt-{step}.index").exists():
                path.unlink()

    def restore(self, session: Any, checkpoint: str) -> None:
        record = self.folder / f"{Path(checkpoint).name}.json"
        if not record.exists():
            log.warning(
                "%s has no place in the data saved with it, so the input starts from its beginning.", checkpoint
            )
            return
        self._resumed_from = Path(checkpoint).name
        try:
            fields = json.loads(record.read_text(encoding="utf-8"))
            if self.loss_scale:
                self.loss_scale.load_state_dict(fields["loss_scale"])
            if "why_unsaved" in fields:
                self._start_again(f"tf.data could not save the run's place in it: {fields['why_unsaved']}")
            elif not self._fingerprint.matches(session, fields["dataset"]):
                self._start_again("input_fn gives other data, or prepares it in another way, than when it was saved.")
            else:
                self._restore_iterator(session, str(record.with_suffix(".input")))
        except (KeyError, TypeError, ValueError, tf.errors.OpError) as error:
            raise InputError(
                f"The place in the data that {record} records cannot be restored: {_cause(error)} "
                "Delete that file to go on from the checkpoint with the input at its beginning."
            ) from error

    def start_new_pass(self, session: Any) -> bool:
        """Start the input again if what has ended is the pass that was restored. Returns whether it was."""
        if not self._in_earlier_pass:
            return False
        self._in_earlier_pass = False
        session.run(self.built.iterator.initializer)
        log.info("The input has reached its end, so it starts again.")
        return True

    def _start_again(self, why: str) -> None:
        log.warning("The input starts from its beginning, because %s", why)

    def _restore_iterator(self, session: Any, prefix: str) -> None:
        session.run(self._restore, {self._prefix: prefix})
        self._in_earlier_pass = True
        if session.run(self._has_next):
            session.run(self._restore, {self._prefix: prefix})  # the look ahead took a batch
            log.info("The input goes on from where it was.")
        else:
            self.start_new_pass(session)


class _Fingerprint:
    """A hash of a pipeline's ops and constants, such as its file names or the arrays that it holds."""

    def __init__(self, dataset: Any) -> None:
        self._graph = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=_IGNORE_EXTERNAL_STATE
        )
        self._edited = v1.placeholder(tf.string, ())
        self._hash = tf.raw_ops.DatasetFingerprint(input_dataset=tf.raw_ops.DatasetFromGraph(graph_def=self._edited))
        self._value: int | None = None

    def of(self, session: Any) -> int:
        if self._value is None:
            self._value = int(session.run(self._hash, {self._edited: _without_tokens(session.run(self._graph))}))
        return self._value

    def matches(self, session: Any, saved: int) -> bool:
        try:
            return self.of(session) == saved
        except tf.errors.OpError:  # then this cannot be the pipeline that was hashed
            return False


def _without_tokens(serialized: bytes) -> bytes:
    """A Python function is known by a number that counts all those of the process."""
    graph = v1.GraphDef.FromString(serialized)
    for function in graph.library.function:
        for node in function.node_def:
            if "token" in node.attr:
                node.attr["token"].s = b""
    return graph.SerializeToString()


def _cause(error: Exception) -> str:
    """TensorFlow puts a traceback before the cause, and the node's name after it."""
    lines = [line.strip() for line in getattr(error, "message", repr(error)).splitlines()]
    return next((line for line in reversed(lines) if line and not line.startswith("[[")), "")[:300].rstrip(".") + "."
