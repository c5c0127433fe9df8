"""`modelzoo generate SOURCE --prompt TEXT`."""

import inspect
import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from modelzoo.cli.sources import add_source_arguments, open_with_assets
from modelzoo.common.arguments import Parser, whole_number
from modelzoo.errors import InputError

EXAMPLE = 'example:\n  modelzoo generate openai-community/gpt2 --prompt "The wafer" --max_new_tokens 40 --temperature 0'
NEW_TOKENS, TEMPERATURE = 100, 0.8
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _parse(argv: Sequence[str]) -> Namespace:
    parser = Parser("modelzoo generate", description="Write text with a GPT or T5 model.", epilog=EXAMPLE)
    add_source_arguments(parser)
    own = "default: the model's own, else"
    parser.add_argument("--prompt", default="", metavar="TEXT", help="what GPT continues, or T5 reads")
    parser.add_argument("--max_new_tokens", type=whole_number, metavar="N", help=f"({own} {NEW_TOKENS})")
    parser.add_argument("--temperature", type=float, metavar="T", help=f"0 is greedy ({own} {TEMPERATURE})")
    parser.add_argument("--top_k", type=whole_number, metavar="K", help="choose among the K likeliest tokens; 0 is all")
    parser.add_argument(
        "--top_p", type=float, metavar="P", help="choose among the likeliest tokens whose chances sum to P"
    )
    parser.add_argument("--seed", type=whole_number, metavar="N", help="makes sampling repeatable")
    parser.add_argument(
        "--ignore_generation_config", action="store_true", help="of the model's own settings, use only its stop tokens"
    )
    args = parser.parse_args(argv)
    if (args.max_new_tokens or 0) < 0:
        raise InputError("--max_new_tokens must be at least 0.")
    return args


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)
    import torch

    from modelzoo.common.data.tokenizer import Tokenizer
    from modelzoo.common.data.tokenizer_settings import SETTINGS
    from modelzoo.common.model_spec import ModelOffer
    from modelzoo.common.pytorch.generation import Sampling, generate_tokens
    from modelzoo.common.pytorch.generation_config import GenerationConfig

    flags = {key: value for key in ("temperature", "top_k", "top_p") if (value := getattr(args, key)) is not None}
    Sampling(**flags)  # refuses a wrong value before the model is fetched
    opened, assets = open_with_assets(args)
    offer = ModelOffer.of(opened.model)
    if offer.decoding is None:
        raise InputError(f"{type(opened.model).__name__} does not write text. For its predictions, use --mode predict.")
    generation = GenerationConfig.from_assets(assets, args.source)
    generation = generation.without_rules() if args.ignore_generation_config else generation
    sampling = replace(generation.sampling(Sampling(TEMPERATURE)), **flags)
    if unsupported := generation.unsupported(samples=sampling.temperature > 0):
        raise InputError(
            f"The generation settings of {args.source} have {', '.join(unsupported)}, which is unsupported. "
            "To write text without the model's settings, pass --ignore_generation_config."
        )

    tokenizer, device = Tokenizer.from_assets(assets, args.source), "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer.backend.encode_special_tokens = False  # one typed in a prompt is meant
    prompt = tokenizer.encode(args.prompt.encode(errors="replace").decode())
    stop_ids = generation.stop_ids(tokenizer.roles.get("eos"))
    opened.model.to(device)
    torch.seed() if args.seed is None else torch.manual_seed(args.seed)
    with torch.inference_mode():
        if inspect.signature(offer.decoding).parameters:  # an encoder reads the prompt
            source = torch.tensor([[*prompt, tokenizer.id_of("eos")]], device=device)
            next_logits, shown = offer.decoding(source, torch.ones_like(source)), []
            first = getattr(offer.config, "decoder_start_token_id", None)
            start = [tokenizer.decoder_start_id if first is None else first]
        else:
            adds_bos = json.loads(assets.get(SETTINGS, "{}")).get("add_bos_token") or tokenizer.adds_bos
            next_logits, shown = offer.decoding(), prompt
            start = [_bos_id(tokenizer, generation.bos_token_id), *prompt] if adds_bos or not prompt else prompt
        most = (
            generation.most_new_tokens(len(start), NEW_TOKENS) if args.max_new_tokens is None else args.max_new_tokens
        )
        next_logits = generation.constrained(next_logits, most, stop_ids)
        tokens = map(int, generate_tokens(next_logits, torch.tensor([start], device=device), most, stop_ids, sampling))
        for text in stream_text(tokenizer, shown, (token for token in tokens if token not in stop_ids)):
            print(_CONTROL.sub("\ufffd", text) if sys.stdout.isatty() else text, end="", flush=True)
    print()


def _bos_id(tokenizer: Any, models_own: int | None) -> int:
    """What a text starts from. A config may still have GPT-2's id, which a smaller vocabulary lacks."""
    if models_own is not None and 0 <= models_own < tokenizer.vocab_size:
        return models_own
    return tokenizer.roles["bos"] if tokenizer.adds_bos else tokenizer.id_of("eos")


def stream_text(tokenizer: Any, prompt: list[int], tokens: Iterator[int]) -> Iterator[str]:
    """Text as soon as it is final: a character may take several tokens, and a token's spacing depends on the last."""
    ids, start, done = list(prompt), 0, 0

    def fresh() -> str:
        return tokenizer.decode(ids[start:])[len(tokenizer.decode(ids[start:done])) :]

    if prompt:
        yield fresh()
        done = len(ids)
    for token in tokens:
        ids.append(token)
        if (text := fresh()) and not text.endswith("\ufffd"):
            yield text
            start, done = done, len(ids)
    yield fresh()
