"""Each private name of torch that we use still does what we use it for. A new torch should fail here first."""

import importlib
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from modelzoo.device import torch_internals as internals


class Spy(internals.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def sgd(**options):
    weight = nn.Parameter(torch.zeros(2))
    weight.grad = torch.ones(2)
    return weight, torch.optim.SGD([weight], 1.0, **options)


def test_unsaved_attributes():
    module = nn.BatchNorm1d(2)
    module.register_buffer("mask", mask := torch.ones(2), persistent=False)
    attributes = internals.unsaved_attributes(module)
    assert attributes.pop("mask") is mask
    assert attributes.keys() == {"num_features", "eps", "momentum", "affine", "track_running_stats"}


def test_argument_names():
    assert internals.argument_names(torch.ops.aten.ones.default) == ["size", "dtype", "layout", "device", "pin_memory"]


def test_dynamos_settings():
    config = importlib.import_module(f"{internals.DYNAMO}.config")
    assert {name: getattr(config, name) for name in internals.DYNAMO_SETTINGS} == internals.DYNAMO_SETTINGS


def test_new_fakes():
    mode = internals.FakeTensorMode()
    fakes = internals.FakeMaker(mode)
    whole = fakes.make((2, 3), (3, 1), 0, torch.float32)
    row = fakes.make((3,), (1,), 3, torch.float32, view_of=whole)
    with mode:
        theirs = whole[1]
        assert (row.shape, row.stride(), row.storage_offset(), row.device) == (theirs.shape, (1,), 3, theirs.device)
        assert internals.storage_id(row) == internals.storage_id(theirs) == internals.storage_id(whole)
        assert vars(row) == vars(theirs)
        assert internals.is_plain_fake(row) and not internals.is_plain_fake(torch.tensor(1.0))
        with Spy() as spy:
            torch.ops.prim.device(row)
        assert internals.is_device_query(spy.ops[0])
    assert not isinstance(row, nn.Parameter)
    internals.mark_as_parameter(row)
    assert isinstance(row, nn.Parameter)


def test_onednn_disabled():
    before = torch.backends.mkldnn.enabled
    with internals.onednn_disabled():
        assert not torch.backends.mkldnn.enabled
    assert torch.backends.mkldnn.enabled == before


def test_fans():
    assert internals.fan_in_and_fan_out(torch.empty(5, 3, 2, 2)) == (12, 20)


def test_trees():
    nest = {"a": [torch.ones(1), 2]}
    leaves, spec = internals.tree_flatten(nest)
    assert isinstance(spec, internals.TreeSpec) and internals.tree_leaves(nest) == leaves
    assert internals.tree_unflatten([3, 4], spec) == {"a": [3, 4]}
    assert internals.tree_map(type, nest) == {"a": [Tensor, int]}
    assert internals.tree_map_only(Tensor, len, nest) == {"a": [1, 2]}
    assert [internals.keystr(path) for path, _ in internals.tree_flatten_with_path(nest)[0]] == ["['a'][0]", "['a'][1]"]
    assert internals.keystr((internals.MappingKey("a"),)) == "['a']"


def test_tree_nodes_come_and_go():
    class Box:
        pass

    internals.register_pytree_node(Box, lambda box: ([1], None), lambda leaves, context: Box())
    assert internals.is_pytree_node(Box) and internals.tree_leaves(Box()) == [1]
    internals.deregister_pytree_node(Box)
    assert not internals.is_pytree_node(Box)


def test_norm_bases():
    assert all(issubclass(kind, internals.BatchNormBase) for kind in (nn.BatchNorm2d, nn.SyncBatchNorm))
    assert issubclass(nn.InstanceNorm2d, internals.NormBase) and issubclass(internals.BatchNormBase, internals.NormBase)


def test_dispatch_modes():
    x = torch.ones(())
    with Spy() as spy:
        x.item()
        with internals.disable_dispatch_modes():
            x.neg()
    assert list(map(internals.is_item_op, spy.ops)) == [True]


def test_fake_tensors():
    with internals.FakeTensorMode():
        x = torch.empty(3)
        assert isinstance(x, internals.FakeTensor)
        assert internals.storage_id(x) == internals.storage_id(x[1:]) != internals.storage_id(torch.empty(3))
        with pytest.raises(internals.DataDependentOutputException) as error:
            x.sum().item()
        with pytest.raises(internals.DynamicOutputShapeException):
            x.nonzero()
        with internals.replaced_fake_tolist(lambda tensor: "read"):
            assert x.tolist() == "read"
    assert internals.is_fake_tensor_error(error.value) and not internals.is_fake_tensor_error(ValueError())


def test_quiet_fake_tensors():
    logger = logging.getLogger(internals.FakeTensor.__module__)
    with internals.quiet_fake_tensors():
        assert logger.disabled
    assert not logger.disabled


def test_divide_all():
    tensors = [torch.ones(1), torch.ones(2)]
    internals.divide_all(tensors, torch.tensor(4.0))
    assert torch.cat(tensors).tolist() == [0.25] * 3


def test_tensor_hooks():
    weight = nn.Parameter(torch.ones(1))
    assert not internals.gradient_hooks(weight) and not internals.has_post_accumulate_hooks(weight)
    weight.register_hook(abs)
    weight.register_post_accumulate_grad_hook(print)
    assert internals.gradient_hooks(weight) == [abs] and internals.has_post_accumulate_hooks(weight)


def test_autograd_nodes():
    y, running = torch.ones((), requires_grad=True).exp(), []
    made = internals.last_autograd_node()
    y.grad_fn.register_hook(lambda *_: running.append(internals.running_autograd_node()))
    y.backward()
    assert running == [made] and internals.running_autograd_node() is None


def test_a_modules_tensors_and_hooks():
    norm = nn.BatchNorm1d(1)
    parameters, buffers, attributes = internals.tensor_holders(norm)
    assert "weight" in parameters and "running_mean" in buffers and "eps" in attributes
    norm.register_forward_pre_hook(abs)
    norm.register_forward_hook(min)
    norm.register_full_backward_pre_hook(max)
    norm.register_full_backward_hook(sum)
    with nn.modules.module.register_module_forward_hook(len):
        assert internals.module_hooks(nn.Sequential(norm)) == [len, abs, min, max, sum]


@pytest.mark.filterwarnings("error")
def test_step_hooks_and_schedulers():
    _, optimizer = sgd()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    internals.mark_stepped(optimizer)
    scheduler.step()
    assert not internals.has_step_hooks(optimizer)
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(print):
            assert internals.has_step_hooks(optimizer)
    optimizer.step = lambda: None
    assert internals.has_step_hooks(optimizer)


def test_an_undecorated_step_runs_no_hooks():
    weight, optimizer = sgd()
    optimizer.register_step_pre_hook(lambda *_: pytest.fail("the wrapper ran"))
    with torch.no_grad():
        internals.undecorated(torch.optim.SGD.step)(optimizer)
    assert weight.tolist() == [-1, -1]


def test_a_fused_optimizer_unscales_and_skips():
    weight, optimizer = sgd(fused=True)
    assert internals.unscales_in_kernel(optimizer) and not internals.unscales_in_kernel(sgd()[1])
    for skip, expected in ((True, 0), (False, -0.25)):
        internals.set_kernel_scaling(optimizer, torch.tensor(4.0), torch.tensor(skip))
        optimizer.step()
        assert weight.tolist() == [expected] * 2


def test_cpu_features():
    assert isinstance(internals.has_fast_bfloat16(), bool)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_onednn_linear():
    x, weight, bias = torch.randn(2, 3), torch.randn(4, 3), torch.randn(4)
    torch.testing.assert_close(internals.onednn_linear(x, weight, bias), F.linear(x, weight, bias))


def test_cpu_flash_attention():
    q, k, v = inputs = [torch.randn(1, 1, 4, 8, requires_grad=True) for _ in range(3)]
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    with torch.no_grad():
        out, sums = internals.cpu_flash_attention(q, k, v, 0.0, True, attn_mask=None, scale=None)
        gradients = internals.cpu_flash_attention_backward(out, q, k, v, out, sums, 0.0, True)
    torch.testing.assert_close((out, *gradients), (expected, *torch.autograd.grad(expected, inputs, out)))


def test_written_arguments():
    assert internals.written_arguments(torch.ops.aten.add_.Tensor) == [0]
    assert internals.written_arguments(torch.ops.aten.view.default) == []


def test_fused_adam():
    expected, weight, grad = nn.Parameter(torch.ones(3)), torch.ones(3), torch.tensor([1.0, -2, 0.1])
    expected.grad = grad
    torch.optim.Adam([expected], 0.1, (0.8, 0.9), 0.5).step()
    internals.fused_adam(weight, torch.zeros(3), torch.zeros(3), grad, torch.ones(()), 0.1, 0.8, 0.9, 0.5)
    torch.testing.assert_close(weight, expected.data)


def test_temporary_aten_kernels():
    with internals.temporary_aten_kernels() as library:
        library.impl("dropout", lambda x, p, train: x + 1, "AutogradCPU")
        assert F.dropout(torch.zeros(1)) == 1
    assert F.dropout(torch.zeros(1)) == 0


def test_checkpointing_goes_through_the_replaced_random_state():
    restored = []
    with internals.replaced_random_state(lambda: "state", restored.append):
        checkpoint(torch.exp, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert "state" in restored and isinstance(torch.get_rng_state(), Tensor)


def test_static_transformer_layers():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval()
    x, mask = torch.ones(1, 3, 4), nn.Transformer.generate_square_subsequent_mask(3)
    with internals.static_transformer_layers(), torch.no_grad(), Spy() as spy:
        assert not torch.backends.mha.get_fastpath_enabled()
        encoder(x, mask)
    assert not any(map(internals.is_item_op, spy.ops)) and torch.backends.mha.get_fastpath_enabled()


def test_write_count():
    tensor = torch.zeros(2)
    before = internals.write_count(tensor)
    tensor[0] = 1
    assert internals.write_count(tensor) > before


def test_allowing_recompiles():
    graphs = []
    add = torch.compile(lambda x, n: x + n, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    with internals.allowing_recompiles(12):
        for n in range(12):
            add(torch.zeros(1), n)
    assert len(graphs) == 12
