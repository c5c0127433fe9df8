"""`modelzoo generate SOURCE --prompt TEXT`."""

import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from modelzoo.cli.sources import add_source_arguments, open_with_assets
from modelzoo.common.arguments import Parser, whole_number
from modelzoo.errors import InputError

EXAMPLE = 'example:\n  modelzoo generate openai-community/gpt2 --prompt "The wafer" --max_new_tokens 40 --temperature 0'
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(argv: Sequence[str]) -> None:
    parser = Parser("modelzoo generate", description="Write text with a GPT or T5 model.", epilog=EXAMPLE)
    add_source_arguments(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="what GPT continues, or T5 reads")
    parser.add_argument("--max_new_tokens", type=whole_number, default=100, metavar="N", help="(default: 100)")
    parser.add_argument("--temperature", type=float, default=0.8, metavar="T", help="0 is greedy (default: 0.8)")
    parser.add_argument("--top_k", type=whole_number, metavar="K", help="choose among the K likeliest tokens")
    parser.add_argument(
        "--top_p", type=float, default=1.0, metavar="P", help="choose among the likeliest tokens whose chances sum to P"
    )
    parser.add_argument("--seed", type=whole_number, metavar="N", help="makes sampling repeatable")
    args = parser.parse_args(argv)
    if args.max_new_tokens < 0:
        raise InputError("--max_new_tokens must be at least 0.")
    import torch

    from modelzoo.common.data.tokenizer import Tokenizer
    from modelzoo.common.model_spec import ModelOffer
    from modelzoo.common.pytorch.generation import Sampling, generate_tokens

    sampling = Sampling(args.temperature, args.top_k, args.top_p)
    opened, assets = open_with_assets(args)
    if (decoding := ModelOffer.of(opened.model).decoding) is None:
        raise InputError(f"{type(opened.model).__name__} does not write text. For its predictions, use --mode predict.")
    tokenizer, device = Tokenizer.from_assets(assets, args.source), "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer.backend.encode_special_tokens = False  # one typed in a prompt is meant
    opened.model.to(device)
    eos = tokenizer.roles.get("eos")
    ids = tokenizer.encode(args.prompt.encode(errors="replace").decode())
    torch.seed() if args.seed is None else torch.manual_seed(args.seed)
    with torch.inference_mode():
        if inspect.signature(decoding).parameters:  # an encoder reads the prompt
            source = torch.tensor([[*ids, tokenizer.id_of("eos")]], device=device)
            next_logits, start, shown = (
                decoding(source, torch.ones_like(source)),
                [tokenizer.decoder_start_id],
                [],
            )
        else:
            next_logits, start, shown = decoding(), ids or [tokenizer.id_of("eos")], ids
        tokens = generate_tokens(next_logits, torch.tensor([start], device=device), args.max_new_tokens, eos, sampling)
        for text in stream_text(tokenizer, shown, (int(token) for token in tokens if int(token) != eos)):
            print(_CONTROL.sub("\ufffd", text) if sys.stdout.isatty() else text, end="", flush=True)
    print()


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
