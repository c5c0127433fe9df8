"""The other contenders: transformers and plain torch, a matrix product, and both sides of generation.

python peers.py NAME STEPS DEVICE FOLDER [same_allocator] [bfloat16] [compiled]

FOLDER holds our run's params and some of its batches. A peer has the batches in memory, so it pays for no loader.
"""

import itertools
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from processes import Turns
from torch import nn
from workloads import NEW_TOKENS, PRODUCT_SIZES, PROMPT

from modelzoo.process import keep_freed_memory

Step = Callable[[], Any]


def training(model: nn.Module, loss_of: Callable[[Any], torch.Tensor], batches: Iterable[Any]) -> Step:
    optimizer = torch.optim.AdamW(model.to(DEVICE).train().parameters(), 1e-4, fused=True)
    source = itertools.cycle(batches)
    if "compiled" in OPTIONS:
        loss_of = torch.compile(loss_of)

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled="bfloat16" in OPTIONS):
            loss = loss_of(next(source))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def saved_batches() -> Any:
    return torch.load(FOLDER / "batches.pt", map_location=DEVICE)


def our_keys() -> dict[str, Any]:
    return json.loads((FOLDER / "params.yaml").read_text())["model"]


def gpt2_model(keys: dict[str, Any]) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": keys["hidden_size"], "n_layer": keys["num_hidden_layers"], "n_head": keys["num_heads"]}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), keys["dropout_rate"])
    return GPT2LMHeadModel(GPT2Config(vocab_size=keys["vocab_size"], use_cache=False, **sizes, **rates))


def gpt2() -> Step:
    model = gpt2_model(our_keys())
    return training(model, lambda batch: model(batch["input_ids"], labels=batch["input_ids"]).loss, saved_batches())


def llama() -> Step:
    from transformers import LlamaConfig, LlamaForCausalLM

    keys = our_keys()
    config = LlamaConfig(
        **{key: keys[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers")},
        intermediate_size=keys["filter_size"],
        num_attention_heads=keys["num_heads"],
        num_key_value_heads=keys["extra_attention_params"]["num_kv_groups"],
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config)
    batches = saved_batches()
    if not (FOLDER / "tokens.json").exists():  # full rows, which need no mask
        batches = [dict.fromkeys(("input_ids", "labels"), batch["input_ids"]) for batch in batches]
    return training(model, lambda batch: model(**batch).loss, batches)


def bert() -> Step:
    from transformers import BertConfig, BertForPreTraining

    keys = our_keys()
    sizes = {key: keys[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers")}
    model = BertForPreTraining(
        BertConfig(**sizes, num_attention_heads=keys["num_heads"], intermediate_size=keys["filter_size"])
    )
    batches = saved_batches()
    for batch in batches:
        labels = batch.pop("labels").masked_fill(batch.pop("masked_lm_mask") == 0, -100)
        batch["labels"] = torch.full_like(batch["input_ids"], -100).scatter(1, batch.pop("masked_lm_positions"), labels)
    return training(model, lambda batch: model(**batch).loss, batches)


def t5() -> Step:
    from transformers import T5Config, T5ForConditionalGeneration

    keys = our_keys()
    sizes = {key: keys[key] for key in ("d_model", "d_kv", "d_ff", "num_heads", "dropout_rate")}
    config = T5Config(
        vocab_size=keys["src_vocab_size"], num_layers=keys["encoder_num_hidden_layers"], use_cache=False, **sizes
    )
    model = T5ForConditionalGeneration(config)
    return training(model, lambda batch: model(**batch).loss, saved_batches())


def unet() -> Step:
    def block(inputs: int, width: int) -> nn.Module:
        stages = (
            (nn.Conv2d(n, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True))
            for n in (inputs, width)
        )
        return nn.Sequential(*itertools.chain(*stages))

    widths = our_keys()["encoder_filters"]
    down = nn.ModuleList(block(*pair) for pair in itertools.pairwise([1, *widths]))
    up = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in itertools.pairwise(widths[::-1]))
    merge, last = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1]), nn.Conv2d(widths[0], 2, 1)

    def loss_of(batch: Any) -> torch.Tensor:
        x, skips = batch[0], []
        for stage in down[:-1]:
            skips.append(stage(x))
            x = F.max_pool2d(skips[-1], 2)
        x = down[-1](x)
        for grow, stage in zip(up, merge, strict=True):
            x = stage(torch.cat([grow(x), skips.pop()], 1))
        return F.cross_entropy(last(x), batch[1])

    model = nn.ModuleList([down, up, merge, last])
    if DEVICE == "cuda":  # as torch's tuning guide advises
        torch.backends.cudnn.benchmark = True
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return training(model, loss_of, saved_batches())


def fc_mnist() -> Step:
    """The loader is part of this peer: torchvision's data set, with a transform for each sample."""
    from torchvision import datasets, transforms

    keys = our_keys()
    steps = [
        transforms.ToTensor(),
        transforms.Normalize((0.1307,), (0.3081,)),
        lambda x: torch.as_tensor(x, dtype=torch.float32),
    ]
    digits = datasets.MNIST(
        FOLDER, transform=transforms.Compose(steps), target_transform=lambda y: torch.as_tensor(y, dtype=torch.int32)
    )
    loader = torch.utils.data.DataLoader(digits, 128, shuffle=True, drop_last=True)
    widths = [784, *[keys["hidden_size"]] * keys["depth"]]
    hidden = ((nn.Linear(*pair), nn.ReLU(), nn.Dropout(0.0)) for pair in itertools.pairwise(widths))
    model = nn.Sequential(nn.Flatten(), *itertools.chain(*hidden), nn.Linear(widths[-1], 10), nn.LogSoftmax(1)).to(
        DEVICE
    )
    optimizer, source = (
        torch.optim.SGD(model.parameters(), 0.001, 0.9),
        itertools.chain.from_iterable(itertools.repeat(loader)),
    )

    def step() -> None:
        images, labels = next(source)
        F.nll_loss(model(images.to(DEVICE)), labels.to(DEVICE).long()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def product() -> Step:
    from modelzoo.device.kernels import fast_products

    keep_freed_memory()
    size, dtype = PRODUCT_SIZES[DEVICE], torch.bfloat16 if "bfloat16" in OPTIONS else torch.float32
    a, b = torch.randn(2, size, size, device=DEVICE, dtype=dtype)
    return fast_products()(lambda: a @ b)


def generate() -> Step:
    from transformers import GPT2LMHeadModel

    model, prompt = GPT2LMHeadModel.from_pretrained(FOLDER).to(DEVICE), torch.tensor([PROMPT], device=DEVICE)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return torch.inference_mode()(lambda: model.generate(prompt, do_sample=False, use_cache=True, **lengths))


def our_generate() -> Step:
    from modelzoo.common.pytorch.generation import generate_tokens
    from modelzoo.models import load

    model: Any = load(FOLDER).to(DEVICE)
    prompt = torch.tensor([PROMPT], device=DEVICE)
    return torch.inference_mode()(lambda: list(generate_tokens(model.decoding(), prompt, NEW_TOKENS, None)))


def trainer() -> Step:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Pace(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            TURNS.step()

    rows = [{"input_ids": ids, "labels": ids} for batch in saved_batches() for ids in batch["input_ids"].cpu()]
    arguments = TrainingArguments(
        str(FOLDER / "trainer"),
        per_device_train_batch_size=16,
        report_to="none",
        disable_tqdm=True,
        use_cpu=DEVICE == "cpu",
    )
    return Trainer(gpt2_model(our_keys()), arguments, train_dataset=rows, callbacks=[Pace()]).train


if __name__ == "__main__":
    TURNS, DEVICE, FOLDER = Turns(int(sys.argv[2])), "cuda" if sys.argv[3] == "GPU" else "cpu", Path(sys.argv[4])
    torch.backends.cuda.matmul.allow_tf32 = True  # as the harness has it
    OPTIONS = sys.argv[5:]
    if "same_allocator" in OPTIONS:
        keep_freed_memory()
    take_step = globals()[sys.argv[1]]()
    while True:
        take_step()
        TURNS.step()
