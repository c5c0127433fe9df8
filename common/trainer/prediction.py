"""Mode `predict`: the model's `predict(batch)` over the data, written to `predictions.jsonl`."""

import json
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from modelzoo.common.data.dataset import Output
from modelzoo.common.data.info import DataInfo
from modelzoo.common.trainer.evaluation import Evaluator, evaluating
from modelzoo.common.trainer.run import Run
from modelzoo.common.trainer.stream import length_of
from modelzoo.console import log, progress
from modelzoo.device.torch_internals import tree_map_only
from modelzoo.errors import InputError, count
from modelzoo.files import atomic


def predict(run: Run, evaluator: Evaluator, info: DataInfo) -> None:
    """The model makes the results, and the data set turns them into records."""
    source, path = run.inputs.evaluation[0], run.spec.model_dir / "predictions.jsonl"
    written = 0
    with evaluating(run.device, run.seed), atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
        for record in source.offer.prediction_records(_outputs(run, evaluator), run.spec.model_dir, info):
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
            written += 1
    log.info("Wrote %s to %s", count(written, "prediction"), path)


def _outputs(run: Run, evaluator: Evaluator) -> Iterator[Output]:
    if (model_predict := run.offer.predict) is None:
        name = type(run.model).__name__
        raise InputError(f"Mode predict calls the model's predict(batch), and {name} has none. Add it.")
    first_row = 0
    with progress("predict", length_of(run.inputs.evaluation[0].loader), lines=True) as show:
        for number, batch in enumerate(evaluator.batches(0), 1):
            result = run.device.infer(lambda model, data: model_predict(data), (batch.data,))
            yield Output(batch.data, tree_map_only(Tensor, Tensor.cpu, result), first_row + np.arange(batch.rows))
            first_row += batch.rows
            show(number)
