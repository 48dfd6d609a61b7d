"""Reads and validates `--platform-spec`."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ding_like.config.sources import read_file
from ding_like.errors import UsageError
from ding_like.framework.parallel.launch.settings import as_list


def _as_list(value: Any) -> Any:
    return as_list(value) if isinstance(value, str | None) else value if isinstance(value, list) else [value]


_Numbers = Annotated[list[int], BeforeValidator(_as_list), Field(min_length=1)]
_Texts = Annotated[list[str], BeforeValidator(_as_list)]


class TaskSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    ports: _Numbers | None = None
    address: str | None = None
    node_ids: _Numbers | None = None
    attach_to: _Texts = []
    labels: _Texts = []


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: str | None = None
    """Accepted because DI-engine's spec files name their platform."""
    tasks: list[TaskSpec] = []
    resources: dict[str, dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]] = {}


def read_spec(given: str | None) -> Spec:
    """Parse `--platform-spec`, which is either JSON text or the path of a file."""
    if given is None:
        return Spec()
    try:
        return Spec.model_validate(json.loads(given) if given.lstrip().startswith(("{", "[")) else read_file(given))
    except ValidationError as error:
        problem = error.errors()[0]
        what = "is no key of it" if problem["type"] == "extra_forbidden" else f"is wrong: {problem['msg']}"
        raise UsageError(f"--platform-spec: {'.'.join(map(str, problem['loc'])) or 'the whole'} {what}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--platform-spec cannot be read: {error}") from None
