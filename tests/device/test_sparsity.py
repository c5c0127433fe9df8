"""The algorithms and the transform, against the vendor's recorded runs and against a plain loop in torch."""

import itertools
import json
from contextlib import closing

import pytest
import torch
from helpers import SHARED, needs_shared
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from modelzoo.common.sparsity import GMP, SET, DynamicSparsityAlgorithm, RigL, Static
from modelzoo.common.sparsity.selection import sparsify
from modelzoo.device import ClipByValue, DeviceOptions, LossScaling, Stepper, open_device
from modelzoo.device.sparsity import masks
from modelzoo.device.sparsity.schedules import UpdateSchedule, ValueSchedule
from modelzoo.errors import InputError, RunError

GOLDEN = json.loads((SHARED / "compat/golden/sparsity.json").read_text()) if SHARED.is_dir() else {"cases": []}
CASES = {case["name"]: case for case in GOLDEN["cases"]}


class OneWeight(nn.Module):
    """Its gradient is its batch."""

    def __init__(self, values):
        super().__init__()
        self.weight = nn.Parameter(torch.as_tensor(values).clone())

    def forward(self, gradient):
        return (self.weight * gradient).sum()


def step_of(model, gradient):
    return model(gradient)


def sgd(weights):
    return torch.optim.SGD(weights, lr=0.1, momentum=0.9)


@pytest.fixture
def cpu():
    with closing(open_device("CPU", DeviceOptions())) as device:
        yield device


def started(device, values, sparsity, make_optimizer=sgd, others=(), seed=0, **options):
    model = device.build(lambda: OneWeight(values))
    transforms = [sparsify(model, sparsity, seed), *others]
    stepper = Stepper(device, make_optimizer(model.parameters()), transforms=transforms, **options)
    stepper.start()
    return stepper


def take_step(stepper, gradient):
    loss = stepper.accumulate(step_of, (torch.as_tensor(gradient),))
    return loss, stepper.update()


def mask_of(stepper):
    return stepper.transforms.state["weight"]["sparsity"]["mask"].clone()


def parsed(rows):
    return torch.tensor([[digit == "1" for digit in row] for row in rows])


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@needs_shared
@pytest.mark.parametrize("device_name", ["CPU", "CSX"])
@pytest.mark.parametrize("name", CASES)
def test_the_vendors_runs(name, device_name):
    case = CASES[name]
    config = case["config"]
    if name == "rigl_cosine_cpu_defect":  # there the drop fraction is stuck at its value for step 1
        config = config | {"drop_fraction": ValueSchedule("", config["drop_fraction"]).at(1, 0)}
    with closing(open_device(device_name, DeviceOptions())) as device:
        stepper = started(device, case.get("initial_weight", GOLDEN["initial_weight"]), config)
        weight = device.model.weight
        assert mask_of(stepper).equal(parsed(case["initial_mask"]))
        for expected, gradient in zip(case["steps"], GOLDEN["gradients"], strict=False):
            loss, _ = take_step(stepper, gradient)
            mask = mask_of(stepper)
            assert float(loss) == pytest.approx(expected["loss"], abs=1e-5)
            assert mask.sum() == expected["true_count"]
            if expected.get("is_update"):
                assert stepper.transforms.statistics()["sparsity/target"] == pytest.approx(expected["target_sparsity"])
            if "mask_after_drop" in expected:
                assert mask[parsed(expected["mask_after_drop"])].all()
            if "mask" in expected:  # SET grows at random
                assert mask.equal(parsed(expected["mask"]))
                torch.testing.assert_close(weight.detach(), torch.tensor(expected["weight"]))
                momentum = stepper.optimizer.state[weight]["momentum_buffer"]
                torch.testing.assert_close(momentum, torch.tensor(expected["momentum_buffer"]))


@needs_shared
def test_the_vendors_schedules_and_counts():
    for case in GOLDEN["value_schedules"]:
        schedule = ValueSchedule("sparsity", case["config"])
        found = [schedule.at(step, step) for step in range(21)]
        assert found == pytest.approx([min(max(value, 0), 1) for value in case["values"]], abs=2e-7)
    for case in GOLDEN["update_schedules"]:
        assert [step for step in range(21) if step in UpdateSchedule(case["config"])] == case["update_steps"]
    for case in GOLDEN["kept_counts"]:
        assert masks.kept_count(case["numel"], case["sparsity"]) == case["true_count"]


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=40), st.integers(0, 41))
def test_the_largest_are_those_of_a_sort(values, count):
    scores = torch.tensor(values).float()
    found = scores[masks.largest(scores, count)]
    assert found.sort(descending=True).values.equal(scores.sort(descending=True).values[:count])


def test_a_weight_that_starts_at_zero_keeps_some_of_every_row(cpu):
    assert mask_of(started(cpu, torch.zeros(8, 64), Static(0.75, "topk"))).any(1).all()


def test_a_table_with_sparse_gradients_is_refused():
    with pytest.raises(InputError, match="weight has sparse gradients"):
        sparsify(nn.Sequential(nn.Embedding(4, 4, sparse=True)), 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_zeroing_is_masked_fill_bit_for_bit(dtype):
    values = torch.tensor([[-1.5, torch.nan, torch.inf], [2.0, -0.0, -torch.inf]], dtype=dtype).T
    for mask in (random(3, 2) > 0, random(3, 2) <= 0):
        found = values.clone()
        masks.zero_outside(mask, [found])
        expected = values.masked_fill(~mask, 0)
        assert found.contiguous().view(torch.uint8).equal(expected.contiguous().view(torch.uint8))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3))
def test_a_mask_packs_into_a_bit_for_each_weight(shape):
    mask = (random(*shape[::-1]) > 0).permute(*reversed(range(len(shape))))
    bits = masks.packed(mask)
    assert len(bits) == -(-mask.numel() // 8) and masks.unpacked(bits, shape).equal(mask)


@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "RMSprop", "Adafactor", "Rprop"])
def test_static_masks_are_a_masked_gradient_in_torch(name, cpu):
    """The norm, the clipping and an optimizer that looks across a weight all see the masked gradient."""

    def make_optimizer(weights):
        return getattr(torch.optim, name)(weights, lr=0.05)

    stepper = started(cpu, random(6, 8), 0.5, make_optimizer, [ClipByValue(0.3)], max_gradient_norm=1.0)
    mask = mask_of(stepper)
    plain = nn.Parameter(random(6, 8) * mask)
    optimizer = make_optimizer([plain])
    for gradient in random(5, 6, 8, seed=1):
        _, update = take_step(stepper, gradient)
        plain.grad = gradient * mask
        torch.testing.assert_close(update.gradient_norm, nn.utils.clip_grad_norm_([plain], 1.0))
        nn.utils.clip_grad_value_([plain], 0.3)
        optimizer.step()
    torch.testing.assert_close(cpu.model.weight, plain)
    assert mask.sum() == 24 and not cpu.model.weight[~mask].any()


def test_rigl_grows_by_the_unmasked_and_unclipped_gradient_while_the_norm_is_masked(cpu):
    algorithm = RigL(0.75, init_method="topk", drop_fraction=1.0)
    stepper = started(cpu, [[4.0, 3.0, 2.0, 1.0]], algorithm, others=[ClipByValue(0.1)], max_gradient_norm=9.0)
    _, update = take_step(stepper, [[1.0, 5.0, -7.0, 6.0]])
    assert update.gradient_norm == 1 and mask_of(stepper).tolist() == [[False, False, True, False]]
    assert not cpu.model.weight.any() and set(stepper.transforms.state["weight"]["sparsity"]) == {"mask", "kept"}


def test_a_step_that_overflows_advances_neither_the_count_nor_a_mask():
    with closing(open_device("CSX", DeviceOptions("float16"))) as device:
        algorithm = GMP([0.0, 0.5], update={"steps": [0, 1]})
        stepper = started(device, random(4, 4), algorithm, loss_scaling=LossScaling("dynamic", initial=2.0))
        take_step(stepper, torch.full((4, 4), torch.inf))
        assert stepper.transforms.steps == 0 and mask_of(stepper).all()
        take_step(stepper, random(4, 4))
        assert stepper.transforms.steps == 1 and mask_of(stepper).sum() == 8


def test_a_list_of_drop_fractions_starts_at_the_first_update_after_step_0(cpu):
    stepper = started(cpu, random(20, 20), SET(0.9, update={"freq": 1}, drop_fraction=[0.0, 1.0]))
    found = [mask_of(stepper)]
    for _ in range(3):
        take_step(stepper, torch.zeros(20, 20))
        found.append(mask_of(stepper))
    assert [old.equal(new) for old, new in itertools.pairwise(found)] == [True, False, True]


def test_random_masks_follow_the_seed_are_uniform_and_leave_the_generator_alone(cpu):
    state = torch.get_rng_state()
    found = [mask_of(started(cpu, torch.ones(4, 5), 0.75, seed=seed)) for seed in (0, *range(400))]
    assert torch.get_rng_state().equal(state) and found[0].equal(found[1]) and not found[1].equal(found[2])
    assert (torch.stack(found).float().mean(0) - 0.25).abs().max() < 0.08


def test_a_weight_that_the_host_edits_is_masked_again(cpu):
    stepper = started(cpu, random(4, 4), Static(0.5))
    with stepper.host_access(), torch.no_grad():
        cpu.model.weight.fill_(1)
    assert cpu.model.weight.bool().equal(mask_of(stepper))
    with pytest.raises(RunError, match="weight has changed its shape"), stepper.host_access():
        cpu.model.weight = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(RunError, match="weight was renamed or removed"), stepper.host_access():
        del cpu.model.weight


@pytest.mark.parametrize("returned", [torch.ones(4, 4), torch.ones(4, dtype=torch.bool), None])
def test_an_algorithm_must_return_a_mask(returned, cpu):
    class Careless(DynamicSparsityAlgorithm):
        def update_mask(self, p, mask, sparsity):
            return returned

    with pytest.raises(RunError, match=r"Careless.update_mask must return a boolean tensor .* \[4, 4\]"):
        take_step(started(cpu, random(4, 4), Careless(0.5)), random(4, 4))
