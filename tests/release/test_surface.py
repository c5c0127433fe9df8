"""The public surface of the first release (docs/architecture.md) may grow, but nothing in it may go or change."""

import pytest
import surface
from pinned import copy_here, stored

from modelzoo.common import run_utils
from modelzoo.device.emulator.findings import CODES

PROMISED = stored("surface")


def skip_without_its_framework(module):
    if module.startswith("modelzoo.estimator"):
        pytest.importorskip("tensorflow", reason="TensorFlow is not installed: pip install tensorflow-cpu")


@pytest.mark.parametrize("module", PROMISED["modules"])
def test_names_and_signatures(module):
    skip_without_its_framework(module)
    assert surface.losses(PROMISED["modules"][module], surface.describe_module(module)) == []


@pytest.mark.parametrize("command", PROMISED["commands"])
def test_commands_and_flags(command):
    assert surface.losses(PROMISED["commands"][command], surface.describe_command(command)) == []


@pytest.mark.parametrize("title", PROMISED["params keys"])
def test_params_keys(title):
    assert surface.lost_keys(title, PROMISED["params keys"][title]) == []
    assert surface.check_section(title, {"never_a_key": 1}) is None  # or being accepted would prove nothing


def test_finding_codes():
    assert set(PROMISED["finding codes"]) <= set(CODES)


@pytest.mark.parametrize("strategy", PROMISED["report.json"])
def test_the_reports_fields(strategy):
    copy_here("params", "shards/lm")
    assert set(PROMISED["report.json"][strategy]) <= set(surface.report_fields(strategy))


@pytest.mark.parametrize("module", PROMISED["imported by model folders"])
def test_what_model_folders_import(module):
    skip_without_its_framework(module)
    exec(f"from {module} import {', '.join(PROMISED['imported by model folders'][module])}", {})


# The checks above can fail.


@pytest.mark.parametrize(
    "new, is_kept",
    [
        ("(a, b=1, *, c=None)", True),
        ("(a, b=1, d=2, *, c=None, e=3, **more)", True),
        ("(a=0, b=1, c=None)", True),
        ("(a, b=2, *, c=None)", False),
        ("(a, b, *, c=None)", False),
        ("(a, b=1)", False),
        ("(x, b=1, *, c=None)", False),
        ("(a, d=2, b=1, *, c=None)", False),
        ("(a, *, b=1, c=None)", False),
        ("(a, /, b=1, *, c=None)", False),
        ("(a, b=1, *, c=None, d)", False),
        ("exists", False),
    ],
)
def test_a_signature_may_only_grow(new, is_kept):
    assert (surface.losses({"f": "(a, b=1, *, c=None)"}, {"f": new}) == []) == is_kept


@pytest.mark.parametrize(
    "change, is_kept",
    [
        ({"choices": ["a", "b", "c"]}, True),
        ({"choices": ["a"]}, False),
        ({"default": "b"}, False),
        ({"required": True}, False),
        ({"values": 0}, False),
    ],
)
def test_a_flag_may_only_gain_choices(change, is_kept):
    flag = {"values": 1, "required": False, "choices": ["a", "b"], "default": "a"}
    assert (surface.losses({"--flag": flag}, {"--flag": flag | change}) == []) == is_kept


def test_a_removed_name_and_a_changed_method_are_noticed(monkeypatch):
    def on_eval_end(self, trainer, metrics, step):
        pass

    on_eval_end.__module__ = run_utils.Callback.__module__
    monkeypatch.setattr(run_utils.Callback, "on_eval_end", on_eval_end)
    monkeypatch.setattr(run_utils, "__all__", [name for name in run_utils.__all__ if name != "run"])
    module = run_utils.__name__
    assert surface.losses(PROMISED["modules"][module], surface.describe_module(module)) == [
        "run is gone",
        "Callback.on_eval_end was (self, trainer, metrics) and is (self, trainer, metrics, step)",
    ]


def test_a_lost_key_a_lost_choice_and_a_changed_default_are_noticed():
    old = {"max_stops": {"accepts": [1]}, "mode": {"accepts": ["dream"]}, "log_steps": {"default": 7, "accepts": [7]}}
    assert surface.lost_keys("runconfig", old) == [
        "max_stops: 1 is refused",
        "mode: 'dream' is refused",
        "log_steps was 7 by default and is 1",
    ]
