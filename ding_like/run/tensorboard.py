"""Metric rows as TensorBoard's event files."""

import itertools
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from ding_like.run.files import open_appending, writing
from ding_like.run.rows import STAMPS, step_of


class EventFile:
    def __init__(self, folder: Path, resumed_at: int | None) -> None:
        """TensorBoard hides what earlier files hold after the step `resumed_at`."""
        # TensorBoard reads a folder's files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._file = open_appending(self._path)
        self._records: Any = RecordWriter(self._file)
        self._write([Event(file_version="brain.Event:2")])
        if resumed_at is not None:
            self._write([Event(step=resumed_at + 1, session_log=SessionLog(status=SessionLog.START))])

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Rows of one step are averaged, since a chart has one point for each."""
        events = []
        for step, same in itertools.groupby(rows, step_of):
            columns = defaultdict(list)
            for row in same:
                for name, value in row.items():
                    if name not in STAMPS:
                        columns[name].append(value)
            events.append(event := Event(step=step))
            for name, values in columns.items():
                event.summary.value.add(tag=name, simple_value=sum(values) / len(values))
        self._write(events)

    def close(self) -> None:
        with suppress(OSError):  # `_write` has reported it
            self._file.close()

    def _write(self, events: list[Any]) -> None:
        with writing(self._path):
            for event in events:
                event.wall_time = time.time()
                self._records.write(event.SerializeToString())
            self._file.flush()
