"""The verdict on each op against what real hardware did with it, and the rewrites and notes that come with it."""

import csv
import math
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import SHARED, agree, fit, needs_shared, tiny, train
from op_cases import CASES
from torch import nn

from modelzoo.device.emulator import evidence, ops
from modelzoo.device.emulator.compiler.compiling import compile
from modelzoo.device.emulator.compiler.systems import SYSTEMS
from modelzoo.device.emulator.compiler.target import Target
from modelzoo.device.emulator.refusals import REFUSALS
from modelzoo.device.emulator.runtime.executor import Executor
from modelzoo.device.emulator.tracing import patterns
from modelzoo.device.emulator.tracing.capture import capture
from modelzoo.errors import RunError

# The study gave these their weights as batch inputs, so its failures say nothing about the layers.
DOUBTFUL = {"batch_norm", "conv2d", "convolution", "instance_norm", "native_layer_norm"}
NO_VERDICT_OF_OURS = {"bilinear", "unique_dim"}  # never tried there, and of a shape that depends on the data
X = torch.rand(2, 4, 4, 4, generator=torch.Generator().manual_seed(0)) * 0.9 + 0.05


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.weight = call, nn.Parameter(torch.ones(X.shape))

    def forward(self, x):
        x = x * self.weight
        result = self.call(x)
        return (
            sum(part.float().square().sum() for part in (result if isinstance(result, tuple) else [result])) + x.sum()
        )


def compiled(call):
    model = Calling(call)
    program = capture(model, lambda model, x: model(x), (X,), True)
    return model, program, compile([program], Target(SYSTEMS["cs3"])).to_dict()


def verdict(report):
    codes = {finding["code"] for finding in report["findings"] if finding["severity"] != "note"}
    return "refused" if "refused-op" in codes or not report["ok"] else "compiled"


@needs_shared
def test_the_verdicts_are_the_hardwares():
    with (SHARED / "reference/op-verdicts.csv").open(newline="") as file:
        theirs = {row["op"]: row["result"] for row in csv.DictReader(file)}
    assert theirs.keys() == CASES.keys()
    tested = {op: result for op, result in theirs.items() if result != "not tested"}
    expected = tested | dict.fromkeys(DOUBTFUL, "compiled")
    assert {op: verdict(compiled(CASES[op])[2]) for op in tested} == expected


@pytest.mark.parametrize("op", sorted(CASES.keys() - NO_VERDICT_OF_OURS))
def test_refused_or_not_it_runs_here_as_it_does_in_torch(op):
    model, program, report = compiled(CASES[op])
    assert report["ok"], report["findings"]
    gradients = {}
    with torch.random.fork_rng():
        state = {"weight": model.weight} | program.constants
        (loss,), _ = Executor(program.graph).run([X], state, on_gradient=gradients.__setitem__)
    expected = model(X)
    expected.backward()
    torch.testing.assert_close((loss, gradients["weight"]), (expected.detach(), model.weight.grad))


def test_every_op_with_evidence_has_a_kernel_and_one_source():
    table = {name for row in ops.TABLE.values() for name in row.names.split()}
    known = [name for names in evidence.KNOWN.values() for name in names.split()]
    assert len(known) == len(set(known))
    assert {*known, *(name.partition(".")[0].removesuffix("_") for name in REFUSALS)} <= table


def pool3d(x):
    return F.max_pool3d(x, 2)


def windows(x):
    return x.as_strided((2, 4, 4, 2, 2), (64, 16, 4, 2, 1))


# What each piece of code in a rewrite stands for, in terms of the names below.
ORIGINALS = {
    "adaptive_max_pool2d": [lambda x: F.adaptive_max_pool2d(x, 2), lambda x: F.adaptive_max_pool2d(x, (4, 2))],
    "adaptive_max_pool3d": [lambda x: F.adaptive_max_pool3d(x, 2)],
    "aminmax": [lambda x: x.aminmax(dim=1)],
    "as_strided.default": [windows],
    "as_strided_copy": [windows],
    "asinh": [torch.asinh],
    "atanh": [torch.atanh],
    "bernoulli.p": [lambda x: torch.bernoulli(x, 0.25), lambda x: F.dropout2d(x, 0.25)],
    "bernoulli_.float": [lambda x: torch.bernoulli(x, 0.25), lambda x: F.dropout2d(x, 0.25)],
    "binary_cross_entropy": [lambda x: F.binary_cross_entropy(x.sigmoid(), (x > 0).float())],
    "celu": [lambda x: F.celu(x, 0.5)],
    "channel_shuffle": [lambda x: F.channel_shuffle(x, 2)],
    "complex": [lambda x: torch.complex(x, x + 1).abs()],
    "count_nonzero": [lambda x: x.count_nonzero(1).float()],
    "exp2": [torch.exp2],
    "heaviside": [lambda x: torch.heaviside(x, x + 1)],
    "index_select": [lambda x: x[0, 0].index_select(0, INDEX), lambda x: x.index_select(1, INDEX)],
    "max_pool3d_with_indices": [pool3d],
    "nan_to_num": [torch.nan_to_num],
    "pixel_shuffle": [lambda x: F.pixel_shuffle(x, 2)],
    "prod.default": [torch.prod],
    "random": [lambda x: torch.empty_like(x).random_(5)],
    "replication_pad1d": [lambda x: F.pad(x.flatten(0, 1), (2, 1), "replicate").unflatten(0, (2, 4))],
    "round.decimals": [lambda x: x.round(decimals=1)],
    "rrelu_with_noise": [lambda x: F.rrelu(x, 0.1, 0.3, training=True)],
    "softshrink": [lambda x: F.softshrink(x, 0.2)],
    "trace": [lambda x: x[0, 0].trace()],
    "trunc": [torch.trunc],
    "unbind_copy": [lambda x: tuple(torch.unbind_copy(x, 1))],
    "upsample_bilinear2d": [lambda x: F.interpolate(x, (7, 9), mode="bilinear")],
    "upsample_nearest1d": [lambda x: F.interpolate(x.flatten(0, 1), scale_factor=2).unflatten(0, (2, 4))],
    "upsample_nearest2d": [lambda x: F.interpolate(x, scale_factor=2)],
    "zero": [lambda x: x.clone().zero_()],
}
RANDOM = ("bernoulli.p", "bernoulli_.float", "random", "rrelu_with_noise")
INDEX = torch.tensor([3, 0, 3])
NUMBERS = {"k": 2, "dim": 1, "size": 2, "step": 2, "p": 0.25, "training": True, "alpha": 0.5, "groups": 2, "n": 5}
NUMBERS |= {"left": 2, "right": 1, "decimals": 1, "lower": 0.1, "upper": 0.3, "lambd": 0.2, "height": 2, "width": 2}


def rewrites(op):
    """The pieces of code in the fix, as functions of x. One that assigns is run first, as it would be in __init__."""
    names = {"torch": torch, "F": F, "math": math, "index": INDEX} | NUMBERS
    names |= {"height": 4, "width": 4, "new_height": 7, "new_width": 9} if op == "upsample_bilinear2d" else {}
    for code in re.findall("`(.*?)`", REFUSALS[op].rewrite):
        if re.match(r"\w+ = ", code):
            exec(code, names)
            continue

        def call(x, code=code):
            tensors = {"x": x, "logits": x, "real": x, "imag": x + 1, "values": x + 1, "matrix": x[0, 0]}
            return eval(code, names | tensors | {"target": (x > 0).float()})

        yield call


@pytest.mark.parametrize("op", REFUSALS)
def test_each_rewrite_computes_the_same_and_is_not_refused(op):
    x = (X - 0.5) * (1.9 if op == "atanh" else 4)
    if op != "prod.default":
        x[0, 0, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf]) if op == "nan_to_num" else 0
    for original, rewrite in zip(ORIGINALS[op], rewrites(op), strict=True):
        if op in RANDOM:
            torch.manual_seed(0)
            many = x.repeat(2000, 1, 1, 1)
            ours, theirs = ([part.mean(), part.std()] for part in (rewrite(many).abs(), original(many).abs()))
            torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0)
        else:
            expected = original(x)
            torch.testing.assert_close(rewrite(x), tuple(expected) if isinstance(expected, tuple) else expected)
        assert verdict(compiled(rewrite)[2]) == "compiled"


def test_the_report_gives_each_op_its_evidence_and_lines(capsys):
    class Mixed(nn.Module):
        def __init__(self, params):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, batch):
            x = self.layer(batch[0]).topk(2).values  # confirmed
            x = x.tanh()  # documented
            x = F.mish(x)  # assumed
            return x.nan_to_num().sum()  # refused

    report = fit(Mixed, target_device="CSX", validate_only=True).report
    lines = Path(__file__).read_text().splitlines()
    used = {entry["op"]: entry for entry in report["op_evidence"]}
    for op in ("topk", "tanh", "mish", "nan_to_num"):
        assert lines[used[op]["line"] - 1].endswith(f"# {used[op]['evidence']}")
        assert used[op]["file"] == __file__ and used[op]["source"]
    assert all(entry["file"] == __file__ for entry in report["op_evidence"])
    (finding,) = report["findings"]
    assert report["ok"] and (finding["code"], finding["severity"]) == ("refused-op", "warning")
    assert re.search(
        rf"assumed ops.*mish, mish_backward\s+\(test_op_evidence.py:{used['mish']['line']}\)",
        capsys.readouterr().out,
        re.S,
    )


class Patterned(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.table, self.narrow = nn.Parameter(torch.ones(4, 4)), nn.Embedding(9, 4), nn.Embedding(9, 1)
        self.attention, self.norm = nn.MultiheadAttention(4, 1), nn.LayerNorm(4)
        self.register_buffer("mask", torch.ones(4, 4))

    def forward(self, x, ids):
        parts = [
            F.linear(x, self.weight),
            self.table(ids),
            x * self.mask,
            x[0],
            x.split(2)[0],
            x.topk(2)[0],
            x[:, None],
        ]
        parts += [x.argmax(1).int() + 1, x.detach().amax(1), (x > 0).float().sum(), self.weight + x]
        x = x * self.weight
        index = x.argmin(1)  # INT64
        parts += [x.gather(1, index[:, None])]
        parts += [(x > 0).sum()]  # BOOL_REDUCTION
        parts += [torch.cat([x > 0, x < 0])]  # BOOL_LAYOUT
        parts += [(x > 0).triu()]  # BOOL_LAYOUT
        parts += [x.logsumexp(1)]  # MAXIMUM_GRADIENT
        parts += [torch.arange(4)[:, None] > torch.arange(4)]  # NO_INPUT
        parts += [self.norm(self.weight)]  # NO_INPUT
        parts += [self.weight[:2]]  # PARAMETER_PART
        parts += [self.weight.chunk(2)[0]]  # PARAMETER_PART
        parts += [x @ self.weight.t()]  # PARAMETER_TRANSPOSE
        parts += [x @ self.weight.T]  # PARAMETER_TRANSPOSE
        parts += [self.table(ids.reshape(2, 2))]  # EMBEDDING_INDEX
        parts += [self.narrow(ids)]  # EMBEDDING_WIDTH
        parts += [x[:, 1:]]  # SLICE
        parts += [self.attention(x, x, x)[0]]  # multi_head_attention_forward
        parts += [F.cross_entropy(x, ids)]  # cross_entropy
        parts += [F.one_hot(ids, 9)]  # one_hot
        return sum(part.float().sum() for part in parts)


def test_each_pattern_is_a_note_at_its_line_and_nowhere_else():
    inputs = torch.ones(4, 4), torch.arange(4)
    findings = capture(Patterned(), lambda model, *batch: model(*batch), inputs, True).findings
    named = vars(patterns) | patterns.BY_NAME
    marks = (line.rpartition("  # ")[2] for line in Path(__file__).read_text().splitlines())
    expected = {(number, named[mark].fix) for number, mark in enumerate(marks, 1) if mark in named}
    assert len(expected) == 17 and {(finding.line, finding.fix) for finding in findings} == expected
    assert {(finding.code, finding.severity) for finding in findings} == {("refused-pattern", "note")}


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_gets_one_graph_on_any_host_and_trains(layer):
    class Recurrent(nn.Module):
        def __init__(self, params):
            super().__init__()
            self.cells = layer(2, 3, 2, batch_first=True, bidirectional=True)

        def forward(self, batch):
            return (self.cells(batch[0].view(-1, 2, 2))[0].sum((1, 2)) - batch[1]).square().mean()

    def graph(onednn):
        with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
            return capture(Recurrent({}), lambda model, x: model((x, x[:, 0])), (torch.ones(3, 4),), True).graph

    assert graph(True) == graph(False)
    agree(fit(Recurrent, target_device="CSX").losses, fit(Recurrent).losses)


def findings_of(model):
    with pytest.raises(RunError, match="does not compile") as error:
        fit(model, lambda params: [torch.ones(4, 8, dtype=torch.long)], target_device="CSX", validate_only=True)
    return str(error.value)


@pytest.mark.parametrize("may_try_for_real", [True, False])
def test_a_librarys_op_without_a_rule_for_its_shapes_is_a_finding_at_both_lines(may_try_for_real, monkeypatch):
    transformers = pytest.importorskip("transformers")
    if not may_try_for_real:
        monkeypatch.setattr("modelzoo.device.emulator.tracing.recorder.MOST_NUMBERS_TO_TRY", 0)

    class Experts(nn.Module):
        def __init__(self, params):
            super().__init__()
            sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
            self.model = transformers.MixtralForCausalLM(
                transformers.MixtralConfig(vocab_size=16, num_hidden_layers=1, **sizes)
            )

        def forward(self, ids):
            return self.model(input_ids=ids, labels=ids).loss

    message = findings_of(Experts)
    assert re.search(
        r"(?s)_grouped_mm has no kernel.*?\| return self.model\(input_ids.*?which leads to transformers/", message
    )
    assert ("capture-failed" in message) != may_try_for_real


def test_an_error_in_a_library_is_a_finding_and_one_in_the_users_code_is_not():
    Path("site-packages").mkdir()
    Path("site-packages/stranger.py").write_text("def forward(x):\n    raise KeyError('no such thing')\n")
    library = runpy.run_path(str(Path("site-packages/stranger.py").resolve()))

    class Wrapping(nn.Linear):
        def __init__(self, params):
            super().__init__(3, 3)

        def forward(self, ids):
            return library["forward"](ids)

    class Mistaken(Wrapping):
        def forward(self, ids):
            return F.linear(ids.float(), self.weight)

    assert re.search(
        r"(?s)capture-failed.*KeyError.*test_op_evidence.py.*leads to stranger.py:2", findings_of(Wrapping)
    )
    with pytest.raises(RuntimeError, match="same reduction dim"):
        findings_of(Mistaken)


@pytest.mark.parametrize(
    "name, overrides, code, key",
    [
        ("gpt2", ["model.nonlinearity=gelu"], "exact-gelu", "model.nonlinearity"),
        ("gpt2", ["model.vocab_size=70000"], "embedding-size", "model.vocab_size"),
        ("gpt2", ["runconfig.multireplica=true"], "strategy", "runconfig.multireplica"),
        (
            "unet",
            ["model.use_conv3d=true", "train_input.data_dir=absent", "train_input.crop_size=[16,16,16]"],
            "refused-op",
            "model.downscale_method",
        ),
    ],
)
def test_a_finding_in_a_reference_model_names_the_params_key(name, overrides, code, key, capsys):
    report = train(name, tiny(name), device="CSX", validate_only=True, mode="train", overrides=overrides).report
    (finding,) = (finding for finding in report["findings"] if finding["code"] == code)
    assert finding["key"] == key and f"params key: {key}" in capsys.readouterr().out
    assert ("--set" in finding["key_origin"]) == any(override.startswith(key) for override in overrides)
