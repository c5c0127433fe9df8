"""TensorBoard event files. torch's writer would import all of TensorFlow where that is installed, and start a thread."""

import io
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class EventFile:
    """One TensorBoard file, flushed after every event."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        is_first = not any(folder.glob("events.out.tfevents.*"))
        self._file = (folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}").open("wb")
        self._records = RecordWriter(self._file)
        self._write(file_version="brain.Event:2")
        if (
            is_first
        ):  # TensorBoard's Python reader takes the first START as the run's own, and only later ones as resumes
            self.discard_from(0)

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()

    def _values(self, step: int, values: list[Any]) -> None:
        self._write(step=step, summary=Summary(value=values))

    def discard_from(self, step: int) -> None:
        """Tell TensorBoard to forget what an earlier attempt logged from this step on."""
        self._write(step=step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self._values(step, [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])

    def histogram(self, step: int, tag: str, values: np.ndarray) -> None:
        values = values[np.isfinite(values)].astype(np.float64)
        if values.size:
            counts, edges = np.histogram(values, 30)
            moments = {"num": values.size, "sum": values.sum(), "sum_squares": values @ values}
            histogram = HistogramProto(
                min=values.min(), max=values.max(), bucket_limit=edges[1:], bucket=counts, **moments
            )
            self._values(step, [Summary.Value(tag=tag, histo=histogram)])

    def image(self, step: int, tag: str, pixels: np.ndarray) -> None:
        from PIL import Image

        channels, height, width = pixels.shape
        rgb = (pixels.clip(0, 1) * 255).round().astype(np.uint8).repeat(3 // channels, 0).transpose(1, 2, 0)
        Image.fromarray(rgb).save(png := io.BytesIO(), "PNG")
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png.getvalue())
        self._values(step, [Summary.Value(tag=tag, image=image)])

    def close(self) -> None:
        self._file.close()
