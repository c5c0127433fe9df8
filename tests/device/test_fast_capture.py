"""The short cuts of a capture give the graph that torch's own fake tensors do."""

import json
from pathlib import Path

import pytest
import torch
from helpers import DECODERS, FIVE, python
from op_cases import CASES
from test_compile import captured_step, model_and_batch
from test_op_evidence import compiled
from torch import nn

from modelzoo.device.emulator.tracing.known_results import KnownResults


def with_and_without(monkeypatch, make_graph):
    made = []
    make = KnownResults._make
    monkeypatch.setattr(KnownResults, "_make", lambda *args: made.append(None) or make(*args))
    fast = make_graph()
    monkeypatch.setattr(KnownResults, "call", lambda self, op, args, kwargs: op(*args, **kwargs))
    assert made
    return fast, make_graph()


def same_but_for_lines(first, second):
    def plain(graph):
        return graph.values, [node[:5] for node in graph.nodes], graph.gradients

    assert plain(first) == plain(second)


@pytest.mark.parametrize("name", FIVE + DECODERS)
def test_reference_models(name, monkeypatch):
    model, batch = model_and_batch(name)
    same_but_for_lines(*with_and_without(monkeypatch, lambda: captured_step(model, batch).graph))


def test_each_op_called_twice(monkeypatch):
    def twice(x):
        return tuple(call(x) for name, call in CASES.items() if name != "unique_dim" for _ in range(2))

    same_but_for_lines(*with_and_without(monkeypatch, lambda: compiled(twice)[1].graph))


def test_calls_that_differ_only_slightly(monkeypatch):
    class Slightly(nn.Linear):
        def forward(self, x):
            whole = x.long()
            parts = [whole * 1, whole * 1.0, whole * True, (whole > 0) * 1, (whole > 0) * True, whole * 1]
            parts += [x[0].t(), x[1].t(), x[0].t() * 2, x[0] * 2, x * torch.tensor(2.0), x * torch.tensor(2.0)]
            return sum(part.sum() for part in parts) * self.weight.sum()

    model = Slightly(2, 2)
    same_but_for_lines(*with_and_without(monkeypatch, lambda: captured_step(model, torch.ones(2, 3, 3)).graph))


COMMAND = """
import sys
from modelzoo.cli.main import main
if sys.argv[1] == "eager":
    import torch._dynamo
main(["run", "bert", "--compile_only", "-o", sys.argv[1], "-c", sys.argv[1]])
print("imported" if "torch._dynamo" in sys.modules else "left alone")
"""


def test_a_compile_command_leaves_dynamo_alone_and_says_the_same():
    assert python("-c", COMMAND, "lazy").endswith("left alone\n")
    assert python("-c", COMMAND, "eager").endswith("imported\n")
    lazy, eager = (json.loads(Path(folder, "compile/report.json").read_text()) for folder in ("lazy", "eager"))
    assert lazy == eager


@pytest.mark.parametrize(
    "use",
    [
        "torch._dynamo.config.cache_size_limit = 3; assert torch._dynamo.config.cache_size_limit == 3",
        "import importlib.util; importlib.util.find_spec('torch._dynamo'); from torch._dynamo.utils import counters; assert torch.compiler.disable(lambda: 1)() == 1",
    ],
)
def test_code_that_wants_dynamo_gets_the_real_one(use):
    script = f"""
import sys, torch
from modelzoo.device.lazy_dynamo import lazy_dynamo
marked = torch._disable_dynamo(lambda: torch.compiler.is_dynamo_compiling())
with lazy_dynamo():
    assert not marked() and "torch._dynamo.eval_frame" not in sys.modules
    {use}
assert torch._dynamo is sys.modules["torch._dynamo"] and torch._dynamo.__file__
assert torch.compile(lambda x: (x + 1, marked()), backend="eager")(torch.ones(1))[1] is False
"""
    python("-c", script)
