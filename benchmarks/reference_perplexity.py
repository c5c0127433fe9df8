"""GPT-2's perplexity on a text file by transformers alone, over the windows that `modelzoo preprocess lm` makes.

python benchmarks/reference_perplexity.py wiki.test.raw
"""

import math
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, LENGTH = "openai-community/gpt2", 1024


@torch.inference_mode()
def main() -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME).eval()
    text = Path(sys.argv[1]).read_text(encoding="utf-8")
    ids = torch.tensor([*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id])
    total = 0.0
    for start in range(0, len(ids) - 1, LENGTH):
        window = ids[start : start + LENGTH + 1]
        logits = model(window[None, :-1], use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    print(f"{len(ids) - 1:,} labels, perplexity {math.exp(total / (len(ids) - 1)):.4f}")


if __name__ == "__main__":
    main()
