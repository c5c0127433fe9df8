"""BERT's encoder with no head, as sentence-embedding models are published. It is loaded and converted, not run."""

from torch import Tensor

from modelzoo.kit.config import Params, reads

from ..config import EncoderConfig, EncoderData
from ..model import Batch, BertBase


class BareConfig(EncoderConfig):
    """The encoder's keys alone."""

    data = EncoderData

    has_pooler: bool = True


@reads(BareConfig)
class BertEncoder(BertBase):
    """With no head there is no loss, so `forward` gives each token's last hidden state."""

    architecture = "BertModel"

    def __init__(self, params: BareConfig | Params) -> None:
        config = BareConfig.read(params, "model")
        super().__init__(config, pooled=config.has_pooler)
        self.config = config

    def forward(self, batch: Batch) -> Tensor:
        return self.bert(batch)  # [B, L, hidden]


build_model = BertEncoder
