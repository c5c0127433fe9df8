"""The tasks: what each reads, how it encodes a record, and how it shapes documents into rows."""

import importlib

from modelzoo.data_preprocessing.options import Options
from modelzoo.data_preprocessing.tasks.base import Task

_CLASSES = {
    "lm": "language.LanguageModelling",
    "t5": "language.SpanCorruption",
    "bert": "bert.BertPretraining",
    "finetune": "finetune.Finetuning",
    "translation": "translation.Translation",
    "classify": "classify.Classification",
    "tokens": "tagging.Tagging",
    "qa": "qa.QuestionAnswering",
    "images": "images.Segmentation",
}


def make_task(options: Options) -> Task:
    module, name = _CLASSES[options.task].split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)(options)
