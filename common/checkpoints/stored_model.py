"""What a source of weights says about the model that it came from, as far as that is known without reading a weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    training_data: Mapping[str, Any] = field(default_factory=dict)  # its `train_input` section
    is_hugging_face: bool = False

    @classmethod
    def of(cls, source: Checkpoint | Foreign, conversion: Conversion | None) -> "StoredModel":
        path = str(source.path)
        if isinstance(source, Checkpoint):
            params, classes = source.params, Classes.from_assets(source.assets, path)
            return cls(path, params.get("model", {}), classes, params.get("train_input", {}))
        classes = Classes.from_assets(source.label_assets, path)
        if source.kind == "vendor":
            params = read_params(source.config)
            return cls(path, params["model"], classes, params.get("train_input", {}))
        matching = conversion.for_model_type(source.config.get("model_type")) if conversion else None
        settings = matching.from_config(source.config, source.shapes) if matching and matching.from_config else {}
        return cls(path, settings, classes, is_hugging_face=True)

    def head_classes(self, size: int) -> Classes:
        """The classes of its head, which has that size. If they came without names, they are bare."""
        # The first release kept the names of a head that a run had replaced with a smaller one.
        if 0 < len(self.classes) <= size:
            return self.classes
        return Classes(tuple(map(str, range(size))), source=self.path)
