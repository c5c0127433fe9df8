"""`modelzoo inspect PATH`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from modelzoo.cli.sources import SOURCE_HELP
from modelzoo.common.arguments import LORA_BASE_HELP, Parser, whole_number

if TYPE_CHECKING:
    from modelzoo.common.checkpoints import Checkpoint
    from modelzoo.common.checkpoints.foreign import Foreign

EXAMPLES = "examples:\n  modelzoo inspect shards\n  modelzoo inspect model_dir --weights"


def main(argv: Sequence[str]) -> None:
    parser = Parser(
        "modelzoo inspect", description="Describe shards or a checkpoint, and check that it is intact.", epilog=EXAMPLES
    )
    parser.add_argument("path", metavar="PATH", help=f"a folder of shards, or {SOURCE_HELP}")
    parser.add_argument("--samples", type=whole_number, default=2, metavar="N", help="samples to decode (default: 2)")
    parser.add_argument("--tokenizer", metavar="NAME", help="to decode shards that have none")
    parser.add_argument("--weights", action="store_true", help="list every weight with its shape")
    parser.add_argument("--lora_base", metavar="PATH", help=LORA_BASE_HELP)
    args = parser.parse_args(argv)
    path = Path(args.path).expanduser()
    if any(path.glob("*.h5")) or any((path / name).exists() for name in ("data_params.json", ".unfinished")):
        from modelzoo.data_preprocessing.inspection import describe_shards

        lines = describe_shards(path, args.samples, args.tokenizer)
    else:
        lines = _describe_weights(args.path, args.weights, args.lora_base)
    for line in lines:
        print(line)


def _describe_weights(name: str, listing: bool, lora_base: str | None) -> Iterator[str]:
    from modelzoo.common.checkpoints import Checkpoint
    from modelzoo.common.params import load_params, yaml_file
    from modelzoo.models.loading import open_source, verify_base

    source = open_source(name)
    if isinstance(source, Checkpoint):
        header, settings = source.header, source.params.get("model", {})
        sizes = {stored: math.prod(source.shapes[weight]) for weight, stored in header["weights"].items()}
        yield f"{source.path}: checkpoint format {header['version']}, written by modelzoo {header['written_by']}"
        yield f"  step {source.step}, {sum(sizes.values()):,} parameters and buffers, {source.path.stat().st_size:,} bytes"
        states = [key for key in header["state"] if key not in ("run", "model_extra", "assets")]
        yield f"  holds: {', '.join(['weights', *states, *source.assets])}"
        if source.in_base:
            held = sum(size for stored, size in sizes.items() if stored not in source.in_base)
            yield f"  LoRA: {held:,} of the parameters are here, and the rest in {source.header['base']['location']}"
    else:
        vendor = source.kind == "vendor"
        settings = dict(load_params(source.config)["model"]) if vendor else source.config
        yield f"{source.path}: " + (
            f"a Cerebras Model Zoo checkpoint at step {source.step}" if vendor else "a Hugging Face model"
        )
        yield f"  {len(source.shapes)} tensors of {sum(map(math.prod, source.shapes.values())):,} values, copies included"
    yield from (f"  {line}" for line in yaml_file.dump({"model": settings}).splitlines())
    if listing:
        yield from (f"  {weight} {list(shape)}" for weight, shape in source.shapes.items())
    yield from _describe_masks(source)
    if isinstance(source, Checkpoint):
        source.verify()
        yield "intact: every checksum matches"
        if source.in_base:
            is_checked = verify_base(source, lora_base)
            yield "the base matches its fingerprint" if is_checked else "the base is checked when your code loads it"


def _describe_masks(source: "Checkpoint | Foreign") -> Iterator[str]:
    """A line for each masked weight, or for each of its parts. The vendor's checkpoints do not record a target."""
    from modelzoo.common.checkpoints.conversion import Converted, Names
    from modelzoo.common.checkpoints.foreign import Foreign
    from modelzoo.common.checkpoints.masks import masks_of

    masks = masks_of(Converted(source, Names({"*": "*"})) if isinstance(source, Foreign) else source)
    lines, pruned, size = [], 0, 0
    for name, rows in masks.rows.items():
        mask, targets = masks.read(name), masks.targets.get(name)
        for place, (start, stop) in enumerate(rows):
            part = mask[start:stop]
            zeros = part.numel() - int(part.count_nonzero())
            target = f"{targets[place]:.2%}" if targets else "-"
            span = "" if len(part) == len(mask) else f"[{start}:{stop}]"
            lines.append(f"    {target:>7} {zeros / part.numel():>7.2%}  {name}{span}")
            pruned, size = pruned + zeros, size + part.numel()
    if lines:
        yield f"  sparsity: {pruned:,} of the {size:,} masked parameters are pruned ({pruned / size:.2%})"
        yield f"    {'target':>7} {'actual':>7}  weight"
        yield from lines
