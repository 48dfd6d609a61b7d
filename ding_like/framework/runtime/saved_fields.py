"""The context's fields as a checkpoint holds them."""

import logging
from collections.abc import Iterable
from typing import Any

from ding_like.errors import PayloadError
from ding_like.framework.context import Context
from ding_like.values.packing import Snapshot, pack

logger = logging.getLogger("ding_like")


def is_savable(value: Any) -> bool:
    return _problem_with(value) is None


def savable_fields(ctx: Context, names: Iterable[str], reported: set[str]) -> dict[str, Any]:
    """Leave out what cannot be saved, with a warning for each name that is not yet `reported`."""
    fields = {}
    for name in sorted((vars(ctx).keys() & names) - {"total_step"}):
        value = vars(ctx)[name]
        if name == "weights" and type(value) is Snapshot:  # the saver restores that with the model
            continue
        if (problem := _problem_with(value)) is None:
            fields[name] = value
        elif name not in reported:
            reported.add(name)
            logger.warning("Checkpoints leave out ctx.%s, so a resume starts it afresh: %s", name, problem)
    return fields


def _problem_with(value: Any) -> PayloadError | None:
    try:
        pack(value)
    except PayloadError as error:
        return error
    return None
