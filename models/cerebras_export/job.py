"""What an export is made from: the model under the vendor's names, and its params, checked."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from modelzoo.common.checkpoints import Checkpoint
from modelzoo.common.checkpoints.conversion import Conversion, Converted
from modelzoo.common.checkpoints.vendor_model import VendorModel
from modelzoo.common.model_spec import ModelOffer
from modelzoo.common.params import Params, load_params
from modelzoo.common.params.lora import LORA_KEY, LoraConfig
from modelzoo.common.params.sparsity import read_sparsity
from modelzoo.common.pytorch.lora.selection import Selector
from modelzoo.common.pytorch.optim.from_params import Recipe, read_optimizer
from modelzoo.common.sparsity.selection import select
from modelzoo.device.sparsity.transform import Sparsify
from modelzoo.errors import InputError
from modelzoo.models.loading import Opened
from modelzoo.models.merging import merged

# The vendor chooses LoRA's layers by their classes alone. None is every linear layer and embedding.
_CLASS_LISTS: tuple[list[str] | None, ...] = (
    None,
    *([name] for name in ("MultiheadAttention", "MultiQueryAttention", "FeedForwardNetwork", "Linear")),
    *([name] for name in ("TransformerDecoderLayer", "TransformerEncoderLayer", "GPTJDecoderLayer")),
)


class Piece(NamedTuple):
    """One of the vendor's tensors: a weight of ours, or some of its rows."""

    their_name: str
    name: str
    weight: Tensor
    rows: slice


@dataclass
class Job:
    """`remarks` collects whatever cannot go as it is."""

    model: nn.Module
    vendor: VendorModel
    params: Params
    source: Checkpoint | Converted
    has_own_params: bool
    pieces: list[Piece]  # in the vendor's order, with a tied weight under each of its names
    recipe: Recipe | None
    sparsity: Sparsify | None
    remarks: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.source.step if isinstance(self.source, Checkpoint) else self.source.foreign.step

    @property
    def parameters(self) -> list[Piece]:
        """As the vendor's `named_parameters` gives them: a tied weight once, under its first name."""
        first: dict[tuple[int, int], Piece] = {}
        for piece in self.pieces:
            first.setdefault((id(piece.weight), piece.rows.start), piece)
        return [piece for piece in first.values() if isinstance(piece.weight, nn.Parameter)]

    def cut(self, piece: Piece, tensor: Tensor) -> Tensor:
        """The vendor's view of a tensor that is shaped like the piece's weight."""
        has_output_rows = not piece.name.endswith("lora_A")
        return (self.vendor.reorder(self.model, piece.name, tensor) if has_output_rows else tensor)[piece.rows]


def job_of(opened: Opened, has_own_params: bool) -> Job:
    remarks: list[str] = []
    offer = ModelOffer.of(opened.model)
    if not (offer.conversion and offer.conversion.to_vendor):
        raise InputError(
            f"Release 2.10 of the Cerebras Model Zoo has no counterpart of {type(opened.model).__name__}. To run a model "
            "of your own there, write a loop for it: modelzoo new DIR --from blank --loop"
        )
    opened = _with_vendors_lora(opened, remarks)
    model, vendor = opened.model, offer.conversion.to_vendor(opened.model.config)
    params = load_params({name: section for name, section in opened.params.items() if section})
    recipe = read_optimizer(params["optimizer"], params.problems) if params["optimizer"] else None
    entries = read_sparsity(params.get("sparsity"), params.problems)
    params.problems.raise_errors()
    sparsity = select(model, entries, 0, params.problems) if entries else None
    remarks += filter(None, [vendor.remark])
    pieces = _pieces(model, offer.conversion, vendor)
    return Job(model, vendor, params, opened.weights, has_own_params, pieces, recipe, sparsity, remarks)


def _pieces(model: nn.Module, conversion: Conversion, vendor: VendorModel) -> list[Piece]:
    pieces = []
    for name, weight in model.state_dict(keep_vars=True).items():
        theirs = conversion.vendor.their_names(name) or [name]
        rows = len(weight) // len(theirs)
        for place, their_name in enumerate(theirs):
            span = slice(place * rows, (place + 1) * rows)
            pieces += [Piece(own, name, weight, span) for own in vendor.names(their_name)]
    pieces.sort(key=lambda piece: vendor.place_of(piece.their_name) or (len(vendor.order),))
    return [piece._replace(their_name=f"model.{piece.their_name}") for piece in pieces]


def _with_vendors_lora(opened: Opened, remarks: list[str]) -> Opened:
    """The adapters go as they are if the vendor can put its own in the same places. If not, they are merged."""
    section = opened.params["model"]
    if not (stored := section.get(LORA_KEY)):
        return opened
    selector = Selector(opened.model, ModelOffer.of(opened.model).vendor_classes)
    entries = [_in_class_names(entry, selector) for entry in (stored if isinstance(stored, list) else [stored])]
    source = opened.weights
    trains_others = isinstance(source, Checkpoint) and source.state("run", "lora", "trained_whole")
    if trains_others or None in entries:
        what = (
            "trains nothing beside its adapters"
            if trains_others
            else "cannot choose these layers, or train others whole"
        )
        remarks.append(f"The vendor's LoRA {what}, so the adapters are merged, and the job trains the whole model.")
        dense = {name: part for name, part in opened.params.items() if name != "sparsity"}
        if dense.keys() != opened.params.keys():
            remarks.append("Merging fills the pruned weights in, so `sparsity` is left out.")
        return merged(Opened(opened.model, dense, opened.weights))
    lora = entries if isinstance(stored, list) else entries[0]
    return Opened(opened.model, opened.params | {"model": section | {LORA_KEY: lora}}, opened.weights)


def _in_class_names(entry: dict[str, Any], selector: Selector) -> dict[str, Any] | None:
    config = LoraConfig.model_validate(entry)
    if config.modules_to_save:
        return None

    def selected(targets: list[str] | None) -> set[str]:
        return {site.path for site in selector.select(config.model_copy(update={"target_modules": targets}))}

    own, wanted = (
        {key: value for key, value in entry.items() if key != "modules_to_save"},
        selected(config.target_modules),
    )
    if not selector.are_names(config.target_modules or []):
        return own
    return next((own | {"target_modules": targets} for targets in _CLASS_LISTS if selected(targets) == wanted), None)
