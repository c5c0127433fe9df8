"""The end of a script that has imported this package."""

import traceback

from modelzoo.common.cstorch import amp, backends
from modelzoo.common.cstorch.session import close_backend, current_backend
from modelzoo.common.cstorch.wafer import NothingLeftToCheck
from modelzoo.console import log
from modelzoo.device.emulator.tracing.frames import source_among
from modelzoo.errors import ModelZooError, RunError


def end_script(error: BaseException | None) -> None:
    """Close the backend, and raise what the script's exit status should tell. `error` is what ended the script.

    A script that is checked by a flag still expects its steps to have run. So once a step is captured, a failure of the
    code after it is no verdict on the script.
    """
    backend = current_backend()
    wafer = backend and backend.wafer
    try:
        if not (backend and backend.is_checked_by_flag):
            if error:
                raise error
            return
        if wafer:
            wafer.publish()
        is_checked = wafer and wafer.has_steps and not wafer.is_capturing
        if error and not isinstance(error, NothingLeftToCheck):
            if isinstance(error, SystemExit | ModelZooError) or not is_checked:
                raise (wafer.failure if isinstance(error, SystemExit) and wafer and wafer.failure else error)
            _say_where_it_stopped(error)
        if wafer and wafer.failure:
            raise wafer.failure
        if not (wafer and wafer.has_steps):
            raise RunError("The script called no function that has @cstorch.trace, so there was nothing to check.")
        if names := ", ".join(wafer.names_not_compiled()):
            if error:
                raise RunError(
                    f"The check did not reach {names}. Have the script skip what stopped it, or call that step earlier."
                )
            log.warning("The script did not call %s, so that was not checked.", names)
    finally:
        close_backend()
        amp.asked, backends.csx = amp.Asked(), backends.Flags()


def _say_where_it_stopped(error: BaseException) -> None:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    file, line = source_among("", ((frame.filename, frame.lineno or 0) for frame in frames)).users_line
    log.warning(
        "The check ends at %s:%d, with %s: %s. No step or closure has run, so the script may lack their results.",
        file,
        line,
        type(error).__name__,
        error,
    )
