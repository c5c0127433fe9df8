"""`--validate_only` and `--compile_only`: compile a model that has no weights, on data that need not exist."""

import json
from functools import partial
from typing import Any

import torch
from torch import nn

from modelzoo.common.params.section import schema_of
from modelzoo.common.trainer import randomness
from modelzoo.common.trainer.batches import Batch, count_rows, weighted_loss
from modelzoo.common.trainer.evaluation import example_inputs
from modelzoo.common.trainer.results import Results
from modelzoo.common.trainer.session import make_model
from modelzoo.common.trainer.settings import Code, Settings
from modelzoo.common.trainer.stream import BatchStream, short_last_batch
from modelzoo.console import log
from modelzoo.device import Device, Workload
from modelzoo.errors import MissingData


def without_weights(code: Code, settings: Settings) -> nn.Module:
    try:
        with torch.device("meta"):
            model = make_model(code, settings)
    except (RuntimeError, NotImplementedError, TypeError) as error:
        if "meta" not in str(error).lower():
            raise
        log.info("The model reads tensor values while it is built, so it is compiled with real weights.")
        model = make_model(code, settings)
    return model


def compile_run(code: Code, settings: Settings, device: Device) -> Results:
    seed = settings.run.seed or 0
    randomness.seed_run(seed)
    settings.complete(code)
    model = device.adopt(without_weights(code, settings))
    workloads = []
    for name, reader, section in reversed(settings.sections(code)[1:]):
        params, schema, short = settings.params.for_section(name, section), schema_of(reader), None
        try:
            loader = reader(params) if reader else None
            if loader is None:
                continue
            stream = BatchStream(loader, seed, device.ranks)
            batch, short = stream.next(), short_last_batch(loader)
            stream.close()
        except MissingData:
            example: Any = getattr(schema and schema.read(params, name), "example_batch", None)
            if example is None:
                raise
            with torch.device("meta"):
                data = example(params)
            batch = Batch(data, count_rows(data))
        inputs, training = example_inputs(model, batch), name == "train_input"
        size = settings.micro_batch_size(section)
        workloads.append(Workload(weighted_loss, partial(tuple, inputs), training, size, short if training else None))
    settings.report_idle_keys(code, device)
    device.compile(workloads)
    return Results(settings.model_dir, report=json.loads((settings.model_dir / "compile" / "report.json").read_text()))
