"""`torch_compile`: each block is one graph, which evaluation and later steps leave alone."""

from functools import partialmethod

import pytest
import torch
from helpers import DECODERS, FIVE, tiny, train
from torch import nn

from modelzoo.common.trainer import Callback
from modelzoo.device.kernels import chunked_loss


class Count(Callback):
    def __init__(self, graphs):
        self.graphs, self.after_steps = graphs, []

    def on_step_end(self, trainer, loss):
        self.after_steps.append(len(self.graphs))


@pytest.mark.parametrize("name", [*FIVE, *DECODERS])
def test_a_block_is_one_graph_and_nothing_is_compiled_again(name, monkeypatch):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(nn.Module, "compile", partialmethod(nn.Module.compile, backend=record, fullgraph=True))
    monkeypatch.setattr(chunked_loss, "_compiled", lambda: chunked_loss._loss_and_gradient)
    params, count = tiny(name, "runconfig.eval_frequency=1", exact=True), Count(graphs)
    compiled = train(name, params, 4, torch_compile=True, callbacks=[count])

    assert count.after_steps == [len(graphs)] * 4
    blocks = {path: module for path, module in compiled.model.named_modules() if module._compiled_call_impl}
    kinds = {(path.rpartition(".")[0], *(one.shape for one in block.parameters())) for path, block in blocks.items()}
    assert 0 < len(graphs) <= len(kinds)
    assert compiled.losses == pytest.approx(train(name, params, 4).losses, rel=1e-4)


def test_a_block_with_a_hook_does_not_take_the_graph_of_one_without(monkeypatch):
    class Amplify(Callback):
        def on_step_end(self, trainer, loss):
            if trainer.step == 1:
                trainer.model.blocks[0].mlp.down_proj.register_forward_hook(lambda module, inputs, output: output * 50)

    monkeypatch.setattr(nn.Module, "compile", partialmethod(nn.Module.compile, backend="eager"))
    params = tiny("llama", exact=True)
    eager, compiled = (
        train("llama", params, 4, torch_compile=on, callbacks=[Amplify()], mode="train") for on in (False, True)
    )
    assert compiled.losses == pytest.approx(eager.losses, rel=1e-5)
