"""Writing and logging what a device has to report. The devices themselves write nothing."""

from contextlib import suppress
from pathlib import Path

from modelzoo.console import log
from modelzoo.device.base import Device
from modelzoo.device.emulator.compiler import report_html, report_text
from modelzoo.device.emulator.compiler.report import Report
from modelzoo.device.emulator.runtime import ledger
from modelzoo.errors import RunError
from modelzoo.files import write_json, write_text


def write_report(report: Report, folder: Path) -> Path:
    """Write `report.json` and `report.html` into the folder, and return the path of the page."""
    fields = report.to_dict()
    page = folder / "report.html"
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "report.json", fields)
    write_text(page, report_html.page(fields))
    return page


def publish_report(report: Report, model_dir: Path | None, *, brief: bool = False) -> None:
    """Write the report into `model_dir/compile`, log its summary, and raise `RunError` if it has errors.

    `brief` is for a run that goes on to train or evaluate.
    """
    page = None if model_dir is None else write_report(report, model_dir / "compile")
    log.info("%s", report_text.summary(report.to_dict(), page, brief and report.ok))
    report.raise_errors()


def publish_numerics(device: Device, model_dir: Path | None) -> None:
    """Log and write `numerics.json`, if the device has emulated 16-bit arithmetic. Call it before closing the device.

    A lost server or a full disk is passed over, since whatever ended the run is the error to show.
    """
    with suppress(RunError, OSError):
        if numerics := device.numerics():
            log.info("%s", ledger.summary(numerics))
            if model_dir is not None:
                write_json(model_dir / "numerics.json", numerics)
