"""Opening the device for one call of an estimator."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from modelzoo.console import log
from modelzoo.device import DeviceOptions, EmulatorOptions, LossScaling, Report, publish_numerics
from modelzoo.device.csx import Emulator
from modelzoo.device.emulator.remote.connection import with_port
from modelzoo.device.loss_scale import LossScale
from modelzoo.estimator.building import Built
from modelzoo.estimator.config import CSRunConfig
from modelzoo.estimator.device_session import DeviceSession
from modelzoo.estimator.spec import ModeKeys

_servers_in_use: set[str] = set()


@contextmanager
def on_device(built: Built, config: CSRunConfig, report: Report) -> Iterator[DeviceSession]:
    """`report` is that of the compile. Training leaves its numerics in the model_dir."""
    training = built.mode == ModeKeys.TRAIN
    with ExitStack() as stack:
        options = EmulatorOptions(
            execution_strategy=config.execution_strategy,
            precision_opt_level=config.precision_opt_level,
            cs_ip=stack.enter_context(_free_server(config.cs_ip)),
        )
        device = stack.enter_context(closing(Emulator(DeviceOptions(report.target.mixed_dtype, emulator=options))))
        stack.callback(publish_numerics, device, Path(config.model_dir) if training else None)
        loss_scale = LossScale(_loss_scaling(config), device) if training else None
        yield DeviceSession(device, built, loss_scale, shown=report.findings)


@contextmanager
def _free_server(cs_ip: str | None) -> Iterator[str | None]:
    """A server takes one job at a time, so an evaluation in the middle of training would wait for ever."""
    address = with_port(cs_ip) if cs_ip else None
    if address in _servers_in_use:
        log.info("This process is already using the device at %s, so this call is emulated here.", address)
        address = None
    if address is None:
        yield None
        return
    _servers_in_use.add(address)
    try:
        yield address
    finally:
        _servers_in_use.remove(address)


def _loss_scaling(config: CSRunConfig) -> LossScaling:
    return LossScaling(
        factor=config.loss_scaling_factor,
        initial=config.initial_loss_scale,
        steps_per_increase=config.steps_per_increase,
        minimum=config.min_loss_scale,
        maximum=config.max_loss_scale,
    )
