"""`modelzoo generate SOURCE --prompt TEXT`."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any

from modelzoo.cli.sources import add_source_arguments, open_with_assets
from modelzoo.common.arguments import Parser, whole_number
from modelzoo.errors import InputError

EXAMPLE = 'example:\n  modelzoo generate openai-community/gpt2 --prompt "The wafer" --max_new_tokens 40 --temperature 0'
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _parser() -> Parser:
    parser = Parser("modelzoo generate", description="Write text with a decoder or T5.", epilog=EXAMPLE)
    add_source_arguments(parser)
    default = "(default: the model's own, else %(default)s)"
    parser.add_argument("--prompt", default="", metavar="TEXT", help="what a decoder continues, or T5 reads")
    parser.add_argument(
        "--chat", action="store_true", help="put the prompt in the model's chat template, and print only the reply"
    )
    parser.add_argument("--system", metavar="TEXT", help="the system prompt, with --chat")
    parser.add_argument("--max_new_tokens", type=whole_number, default=100, metavar="N", help=default)
    parser.add_argument("--temperature", type=float, default=0.8, metavar="T", help=f"0 is greedy {default}")
    parser.add_argument("--top_k", type=whole_number, metavar="K", help="choose among the K likeliest tokens; 0 is all")
    parser.add_argument(
        "--top_p", type=float, default=1.0, metavar="P", help="choose among the likeliest tokens whose chances sum to P"
    )
    parser.add_argument("--seed", type=whole_number, metavar="N", help="makes sampling repeatable")
    parser.add_argument(
        "--ignore_generation_config", action="store_true", help="of the model's own settings, use only its stop tokens"
    )
    return parser


def main(argv: Sequence[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.max_new_tokens < 0:
        raise InputError("--max_new_tokens must be at least 0.")
    if args.system is not None and not args.chat:
        raise InputError("--system is a turn of a chat. Add --chat.")
    if args.chat and not args.prompt.strip():
        raise InputError("--chat needs the user's turn. Give it with --prompt.")
    import torch

    from modelzoo.common.pytorch.generation import Sampling
    from modelzoo.models.writing import Writer

    Sampling(args.temperature, args.top_k, args.top_p)  # refuses a wrong value before the model is fetched
    opened, assets = open_with_assets(args)
    writer = Writer(opened.model, assets, args.source, keeps_rules=not args.ignore_generation_config)
    with redirect_stdout(sys.stderr):  # a warning is no part of the text
        prompt = writer.chat_prompt(args.prompt, args.system) if args.chat else writer.prompt(args.prompt)

    # The model's own settings take the place of our defaults, and the flags that were given still win.
    asks_to_sample = args.top_k is not None or args.top_p < 1
    parser.set_defaults(**writer.generation.defaults(len(prompt.start), asks_to_sample))
    args = parser.parse_args(argv)
    sampling = Sampling(args.temperature, args.top_k, args.top_p, writer.generation.min_p)
    if args.max_new_tokens < 0:
        raise InputError(f"The prompt is longer than the max_length of {args.source}. Pass --max_new_tokens.")
    if unsupported := writer.generation.unsupported(samples=sampling.temperature > 0):
        raise InputError(
            f"The generation settings of {args.source} have {', '.join(unsupported)}, which is unsupported. "
            "To write text without the model's settings, pass --ignore_generation_config."
        )

    torch.seed() if args.seed is None else torch.manual_seed(args.seed)
    texts = stream_text(writer.tokenizer, prompt.shown, writer.write(prompt, args.max_new_tokens, sampling))
    for text in _until(prompt.stop_text, texts) if prompt.stop_text else texts:
        print(_CONTROL.sub("\ufffd", text) if sys.stdout.isatty() else text, end="", flush=True)
    print()


def _until(marker: str, texts: Iterator[str]) -> Iterator[str]:
    """The text before the marker. The last few letters are held back, since the marker may begin among them."""
    held = ""
    for text in texts:
        held, found, _ = (held + text).partition(marker)
        if found:
            break
        safe = max(0, len(held) - len(marker) + 1)
        yield held[:safe]
        held = held[safe:]
    yield held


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
