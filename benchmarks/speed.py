"""Speed and memory: against the peers, on the emulator, and at ten times the size."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measures import Measure, ratio
from processes import HERE, Timing, contest, whole
from workloads import NEW_TOKENS, PRODUCT_SIZES, WORKLOADS


@dataclass
class Bench:
    scratch: Path
    device: str
    rounds: int
    slowdown: float = 0.0
    is_shrunk: bool = False

    @property
    def product_flops(self) -> int:
        return 2 * PRODUCT_SIZES["cuda" if self.device == "GPU" else "cpu"] ** 3

    def folder(self, name: str) -> Path:
        if not (folder := self.scratch / name).exists():
            folder.mkdir()
            whole(HERE / "workloads.py", name, folder, *["shrunk"] * self.is_shrunk)
        return folder

    def script(self, script: Path, params: Path, steps: int, *flags: Any) -> list[Any]:
        flags = (*flags, "--params", params, "--mode", "train", "--model_dir", tempfile.mkdtemp(dir=self.scratch))
        return [HERE / "ours.py", steps, self.slowdown, script, *flags]

    def ours(self, name: str, *settings: str, device: str | None = None, steps: int | None = None) -> list[Any]:
        work, flags = WORKLOADS[name], [f"--set={setting}" for setting in settings]
        script = HERE.parent / "models" / work.model / "run.py"
        return self.script(
            script, self.folder(name) / "params.yaml", steps or work.steps, device or self.device, *flags
        )

    def peer(self, function: str, folder: Path, steps: int = 1, *more: str) -> list[Any]:
        return [HERE / "peers.py", function, steps, self.device, folder, *more]


def _memory(name: str, above: Timing, below: Timing, target: float | None = None) -> Measure:
    return Measure(name, above.peak_bytes / below.peak_bytes, "x", "lower", target)


def against_peer(name: str, bench: Bench) -> Iterator[Measure]:
    work, folder = WORKLOADS[name], bench.folder(name)
    peer, title = bench.peer(work.model, folder, work.steps), work.title
    contenders = {
        "ours": bench.ours(name),
        "peer": peer,
        "tuned": [*peer, "same_allocator"],
        "product": bench.peer("product", folder, 3),
    }
    ours, theirs, tuned, product = contest(contenders, bench.rounds).values()
    yield ratio(f"{title}: speed, same allocator", tuned.seconds, ours.seconds, "higher", work.speed)
    yield ratio(f"{title}: speed", theirs.seconds, ours.seconds, "higher")
    yield _memory(f"{title}: memory", ours, theirs, work.memory)
    yield _memory(f"{title}: memory, same allocator", ours, tuned)
    rows, ceiling = work.data["batch_size"], bench.product_flops / statistics.median(product.seconds)
    flops = rows * json.loads((folder / "compile/report.json").read_text())["flops_per_sample"]
    share = ratio("", product.seconds, ours.seconds, None).value * flops / bench.product_flops
    yield Measure(f"{title}: share of the matmul ceiling", 100 * share, "%")
    yield Measure(f"{title}: matmul ceiling", ceiling / 1e9, "GFLOP/s")
    for who, timing in (("ours", ours), ("peer", theirs)):
        yield Measure(f"{title}: rate, {who}", rows / statistics.median(timing.seconds), "samples/s")
        yield Measure(f"{title}: peak, {who}", timing.peak_bytes / 1e9, "GB")


def fine_tuning(bench: Bench) -> Iterator[Measure]:
    """Both sides are timed by the real token. The peers take turns with us one at a time, as each needs over 10 GB."""
    work, folder = WORKLOADS["finetune"], bench.folder("finetune")
    tokens = json.loads((folder / "tokens.json").read_text())
    for label, options, target in ((", same allocator", ["same_allocator"], work.speed), ("", [], None)):
        contenders = {"ours": bench.ours("finetune"), "peer": bench.peer(work.model, folder, 1, *options)}
        ours, theirs = contest(contenders, bench.rounds).values()
        our_seconds = [seconds / tokens["ours"] for seconds in ours.seconds]
        their_seconds = [seconds / count for seconds, count in zip(theirs.seconds, tokens["peer"][1:], strict=False)]
        yield ratio(f"{work.title}: speed{label}", their_seconds, our_seconds, "higher", target)
        yield _memory(f"{work.title}: memory{label}", ours, theirs)
    yield Measure(f"{work.title}: rate, ours", 1 / statistics.median(our_seconds), "tokens/s")


def own_run(script: Path, params: Path, bench: Bench) -> Iterator[Measure]:
    """A user's model has no peer, so its yardstick is a matrix product timed between its steps."""
    flags = (bench.device, "--max_steps", 10**6, "--set", "runconfig.checkpoint_steps=0")
    first = contest({"run": bench.script(script, params, 2, *flags)}, 1)["run"].seconds[0]
    contenders = {
        "run": bench.script(script, params, max(1, round(0.5 / first)), *flags),
        "product": bench.peer("product", HERE, 3),
    }
    run, product = contest(contenders, bench.rounds).values()
    yield ratio("Your run: step time over a matrix product's", run.seconds, product.seconds, "lower")
    yield _memory("Your run: memory over a matrix product's", run, product)
    yield Measure("Your run: step", statistics.median(run.seconds), "s")


def generation(bench: Bench) -> Iterator[Measure]:
    folder = bench.scratch / "generation"
    whole("-c", "import sys, transformers as t; t.GPT2LMHeadModel(t.GPT2Config()).save_pretrained(sys.argv[1])", folder)
    contenders = {name: bench.peer(name, folder, 1, "same_allocator") for name in ("our_generate", "generate")}
    ours, theirs = contest(contenders, bench.rounds).values()
    yield ratio("Generation: speed, same allocator", theirs.seconds, ours.seconds, "higher", 1.3)
    for who, timing in (("ours", ours), ("peer", theirs)):
        yield Measure(f"Generation: rate, {who}", NEW_TOKENS / statistics.median(timing.seconds), "tokens/s")


def start_up(bench: Bench) -> Iterator[Measure]:
    def once() -> list[float]:
        contenders = {"ours": bench.ours("gpt_tiny"), "peer": bench.peer("trainer", bench.folder("gpt_tiny"))}
        return [timing.ready_after for timing in contest(contenders, 0).values()]

    ours, theirs = map(list, zip(*(once() for _ in range(5)), strict=True))
    yield ratio("Start to first step: speed", theirs, ours, "higher", 1.3)
    yield Measure("Start to first step: ours", statistics.median(ours), "s")
    yield Measure("Start to first step: peer", statistics.median(theirs), "s")


def emulator(bench: Bench) -> Iterator[Measure]:
    contenders = {"CPU": bench.ours("gpt_small", device="CPU"), "float32": bench.ours("gpt_small", device="CSX")}
    contenders["cbfloat16"] = bench.ours("gpt_small", "model.fp16_type=cbfloat16", device="CSX")
    cpu, exact, narrow = contest(contenders, bench.rounds).values()
    yield ratio("Emulated step over the CPU's: float32", exact.seconds, cpu.seconds, "lower", 1.15)
    yield ratio("Emulated step over the CPU's: cbfloat16", narrow.seconds, cpu.seconds, "lower", 1.8)


def sparsity(bench: Bench) -> Iterator[Measure]:
    """Between its updates, which the vendor's files make every 100 steps or more, RigL's step is the static one."""
    contenders = {"dense": bench.ours("gpt_small"), "static": bench.ours("gpt_small", "sparsity=0.75")}
    contenders["RigL"] = bench.ours("gpt_small", "sparsity={algorithm: rigl, sparsity: 0.75, update: {freq: 1}}")
    dense, static, updating = contest(contenders, bench.rounds).values()
    yield ratio("Sparse step over the dense one", static.seconds, dense.seconds, "lower", 1.1)
    yield ratio("Step with an update of RigL's over the dense one", updating.seconds, dense.seconds, "lower")
    yield _memory("Sparse memory over the dense: static", static, dense, 1.15)
    yield _memory("Sparse memory over the dense: RigL", updating, dense, 1.15)


def estimator(bench: Bench) -> Iterator[Measure]:
    """The template's whole training step, with its input, by TensorFlow's kernels and by the emulator's."""

    def template(device: str, *flags: str) -> list[Any]:
        script = HERE.parent / "models/fc_mnist/tf/run.py"
        flags = (*flags, "--max_steps", "1000000", "--set", "runconfig.checkpoint_steps=null")
        return [HERE / "our_estimator.py", 300, script, device, *flags, "-o", tempfile.mkdtemp(dir=bench.scratch)]

    contenders = {"TensorFlow": template("CPU"), "float32": template("CSX")}
    contenders["cbfloat16"] = template("CSX", "--set", "model.fp16_type=cbfloat16")
    theirs, exact, narrow = contest(contenders, bench.rounds).values()
    yield ratio("Estimator's step over TensorFlow's: float32", exact.seconds, theirs.seconds, "lower", 1.5)
    yield ratio("Estimator's step over TensorFlow's: cbfloat16", narrow.seconds, theirs.seconds, "lower")
    yield Measure("Estimator's step: TensorFlow", 1000 * statistics.median(theirs.seconds), "ms")


def disk_store(bench: Bench) -> Iterator[Measure]:
    """Needs 14 GB of memory for the CPU run, and as much disk."""
    cpu = contest({"CPU": bench.ours("gpt2_large", device="CPU")}, 1)["CPU"]
    store = f"runconfig.weight_store={bench.scratch / 'store'}"
    disk = contest({"disk": bench.ours("gpt2_large", store, device="CSX")}, 1)["disk"]
    yield _memory("GPT-2 large from the disk store: memory", disk, cpu, 0.25)
    for who, timing in (("CPU", cpu), ("disk store", disk)):
        yield Measure(f"GPT-2 large: peak, {who}", timing.peak_bytes / 1e9, "GB")
        yield Measure(f"GPT-2 large: step, {who}", timing.seconds[0], "s")


def starting_memory(bench: Bench) -> Iterator[Measure]:
    """A resumed run against a fresh one, and a rank of FSDP against one of DDP, where the weights are most of it."""
    script = [HERE.parent / "models/gpt2/run.py", "CPU", "--params", bench.folder("gpt2") / "params.yaml"]
    script += ["--set", "train_input.max_sequence_length=16"]
    fresh, resumed = (
        whole(*script, "--max_steps", steps, "--model_dir", bench.scratch / "resumed") for steps in (2, 4)
    )
    yield _memory("GPT-2 124M resumed: memory", resumed, fresh, 1.1)
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local_addr",
        "127.0.0.1",
        "--nproc_per_node",
        2,
        *script,
        "--max_steps",
        2,
    ]
    ddp, fsdp = (
        whole(*launch, "--set", f"runconfig.distributed_strategy={how}", "-o", bench.scratch / how)
        for how in ("ddp", "fsdp")
    )
    yield _memory("GPT-2 124M on two ranks: FSDP's memory over DDP's", fsdp, ddp)


def compiling(bench: Bench) -> Iterator[Measure]:
    """Whole processes, taking turns, and each compile with an empty cache."""
    grid = ("--tokens", "26B", "--system", "cs2,cs3", "--num_csx", "1,2,4", "--batch_size", "128,256,512,1024")
    models = {"GPT-2 small": ("gpt2", "--params", "small"), "GPT-3 175B": ("gpt3", "--params", "175b")}
    seconds, peaks = defaultdict(list), {}
    for number in range(bench.rounds):
        seconds["torch"] += whole("-c", "import torch").seconds
        for title, model in models.items():
            folder = bench.scratch / f"compile-{number}-{model[0]}"
            run = whole("-m", "modelzoo", "run", *model, "--compile_only", "-o", folder, "-c", folder / "cache")
            seconds[title] += run.seconds
            peaks[title] = run.peak_bytes
            seconds[f"plan {title}"] += whole("-m", "modelzoo", "plan", *model, *grid, "-o", folder).seconds
    for title, target in zip(models, (1.8, None), strict=True):
        yield Measure(f"Compile {title}: time", statistics.median(seconds[title]), "s", "lower")
        yield ratio(f"Compile {title}: over importing torch", seconds[title], seconds["torch"], "lower", target)
        yield Measure(f"Compile {title}: peak", peaks[title] / 1e9, "GB", "lower", 2)
        yield ratio(f"Plan 24 rows of {title}: over a compile", seconds[f"plan {title}"], seconds[title], "lower", 1.5)


def scaling(bench: Bench) -> Iterator[Measure]:
    def tiny(*settings: str, steps: int = 10) -> list[Any]:
        return bench.ours("gpt_tiny", *settings, steps=steps)

    shards = bench.folder("gpt_tiny") / "shards"
    contenders = {"base": tiny(), "batch": tiny("train_input.batch_size=160", steps=2)}
    contenders["sequence"] = tiny("train_input.max_sequence_length=640", steps=2)
    timings = contest(contenders, bench.rounds)
    for what in ("batch", "sequence"):
        yield ratio(f"Ten times the {what}: step time", timings[what].seconds, timings["base"].seconds, "lower")
        yield _memory(f"Ten times the {what}: memory", timings[what], timings["base"])

    def over(copies: int) -> str:
        text, folder = bench.scratch / f"text-{copies}.txt", bench.scratch / f"shards-{copies}"
        text.write_text((shards.parent / "raw/0.txt").read_text() * copies)
        whole("-m", "modelzoo", "preprocess", "lm", "--input_dir", text, "--output_dir", folder, "--tokenizer", shards)
        return f"train_input.data_dir={folder}"

    saving = ("runconfig.checkpoint_steps=50", "runconfig.max_checkpoints=2", "runconfig.log_steps=1")
    small, large = over(20), over(200)
    contenders = {
        "base": tiny(small, *saving, steps=50),
        "steps": tiny(small, *saving, steps=500),
        "data": tiny(large, *saving, steps=50),
    }
    timings = contest(contenders, 3)
    yield ratio("Ten times the data: step time", timings["data"].seconds, timings["base"].seconds, "lower")
    for what in ("steps", "data"):
        yield _memory(f"Ten times the {what}: memory", timings[what], timings["base"], 1.1)
