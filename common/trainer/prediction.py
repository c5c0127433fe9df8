"""Mode `predict`: the model's `predict(batch)` over the data, written to `predictions.jsonl`."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from modelzoo.common.trainer.evaluation import Evaluator, evaluating
from modelzoo.common.trainer.session import Session
from modelzoo.common.trainer.stream import length_of
from modelzoo.console import log, progress
from modelzoo.errors import InputError, count
from modelzoo.files import atomic


def predict(session: Session, evaluator: Evaluator) -> None:
    """A dataset may turn the outputs into records itself, with `describe_predictions(outputs, folder, assets)`."""
    device, folder = session.device, session.settings.model_dir
    model: Any = device.model
    if not hasattr(model, "predict"):
        raise InputError(f"Mode predict calls the model's predict(batch), and {type(model).__name__} has none. Add it.")
    loader = session.eval_loaders[0][0]

    def outputs() -> Iterator[tuple[Any, Any]]:
        with progress("predict", length_of(loader), lines=True) as update:
            for number, batch in enumerate(evaluator.batches(0), 1):
                result = device.infer(_predict, (batch.data,))
                yield batch.data, tree_map_only(Tensor, Tensor.cpu, result)
                update(number)

    describe = getattr(getattr(loader, "dataset", None), "describe_predictions", _as_rows)
    written = 0
    with (
        evaluating(device, session.seed),
        atomic(folder / "predictions.jsonl") as path,
        path.open("w", encoding="utf-8") as file,
    ):
        for record in describe(outputs(), folder, session.assets):
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
            written += 1
    log.info("Wrote %s to %s", count(written, "prediction"), folder / "predictions.jsonl")


def _predict(model: Any, data: Any) -> Any:
    return model.predict(data)


def _as_rows(outputs: Iterator[tuple[Any, Any]], folder: Any, assets: Any) -> Iterator[dict[str, Any]]:
    for _, output in outputs:
        columns = output if isinstance(output, dict) else {"prediction": output}
        lists = [column.tolist() if torch.is_tensor(column) else column for column in columns.values()]
        yield from (dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True))
