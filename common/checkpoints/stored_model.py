"""What a source of weights says about the model that it came from, as far as that is known without reading a weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelzoo.common.checkpoints.conversion import Conversion
from modelzoo.common.checkpoints.file import Checkpoint
from modelzoo.common.checkpoints.foreign import Foreign
from modelzoo.common.data.classes import Classes
from modelzoo.common.params.load import read_params


@dataclass(frozen=True)
class StoredModel:
    """The `model` section that builds the stored model, and the names of its classes. Either may be empty."""

    path: str
    settings: Mapping[str, Any]
    classes: Classes
    is_hugging_face: bool = False

    @classmethod
    def of(cls, source: Checkpoint | Foreign, conversion: Conversion | None) -> "StoredModel":
        path = str(source.path)
        if isinstance(source, Checkpoint):
            return cls(path, source.params.get("model", {}), Classes.from_assets(source.assets, path))
        classes = Classes.from_assets(source.label_assets, path)
        if source.kind == "vendor":
            return cls(path, read_params(source.config)["model"], classes)
        matching = conversion.for_model_type(source.config.get("model_type")) if conversion else None
        settings = matching.from_config(source.config, source.shapes) if matching and matching.from_config else {}
        return cls(path, settings, classes, is_hugging_face=True)
