"""The config keys that belong to no one algorithm, each with its type, its range and its default."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    WrapValidator,
    model_serializer,
    model_validator,
)

NO_LIMIT = 10**10
"""A `max_env_step` from here on stands for none."""


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _switch(*words: str) -> BeforeValidator:
    """Validate a key that is true, false or one of `words`, with one error message instead of one for each choice."""

    def check(value: Any) -> Any:
        if (value := _lower(value)) not in (*words, True, False):
            raise ValueError(f"Input should be {', '.join(words)}, true or false")
        return value

    return BeforeValidator(check)


def _switch_or_share(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("Input should be true, false or a share from 0 to 1") from None


Integer = Annotated[int, BeforeValidator(_no_bool), Field(lt=2**63)]
Number = Annotated[float, BeforeValidator(_no_bool), Field(allow_inf_nan=False)]
Count = Annotated[Integer, Field(ge=1)]
CountOrZero = Annotated[Integer, Field(ge=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Seconds = Annotated[Positive, Field(le=1e6)]
_ANY_CASE = BeforeValidator(_lower)
Timeout = Annotated[
    Annotated[Seconds | None, Tag("(number)")] | Annotated[Literal["auto"], _ANY_CASE, Tag("(auto)")],
    Discriminator(lambda value: "(auto)" if _lower(value) == "auto" else "(number)"),
]
Share = Annotated[Number, Field(ge=0, le=1)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Schedule(_Section):
    """From `start` to `end` at `max_env_step`, after rising from 0 over the first `warmup` share of the run."""

    start: NonNegative
    end: NonNegative
    shape: Annotated[Literal["linear", "cosine", "exponential"], _ANY_CASE] = "linear"
    warmup: Annotated[Share, Field(lt=1)] = 0.0

    @model_validator(mode="after")
    def _check_ends(self) -> "Schedule":
        if self.shape == "exponential" and not (self.start and self.end):
            raise ValueError("should have a start and an end above 0 for the shape exponential")
        return self

    @model_serializer
    def _without_defaults(self) -> dict[str, Any]:
        return {name: value for name, value in self if value != Schedule.model_fields[name].default}


def _in_order(points: list[list[float]]) -> list[list[float]]:
    shares = [share for share, _ in points]
    if shares != sorted(shares) or shares[-1] > 1:
        raise ValueError("should list [share of the run, value] pairs, with shares that rise from 0 to at most 1")
    return points


def _kind_of_schedule(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "(points)"
    return "(schedule)" if isinstance(value, dict | Schedule) else "(number)"


_Point = Annotated[list[NonNegative], Field(min_length=2, max_length=2)]
Scheduled = Annotated[
    Annotated[NonNegative, Tag("(number)")]
    | Annotated[Schedule, Tag("(schedule)")]
    | Annotated[list[_Point], Field(min_length=1, max_length=100), AfterValidator(_in_order), Tag("(points)")],
    Discriminator(_kind_of_schedule),
]


def _import_name(*words: str) -> AfterValidator:
    """Validate a key that is `module:name`, or one of `words` in any letter case."""

    def check(value: str) -> str:
        if value.lower() in words:
            return value.lower()
        if not all(value.partition(":")):
            raise ValueError(f"should be {', '.join(words)}{' or ' * bool(words)}module:name, such as my_code:MyClass")
        return value

    return AfterValidator(check)


_ImportName = Annotated[str, _import_name()]
_ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Name = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value), Field(min_length=1)]


def _on_or_off(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class Env(_Section):
    id: str | None = None
    kwargs: dict[str, Any] = {}
    eval_kwargs: dict[str, Any] = {}
    num: Count = 8
    eval_num: Count = 5
    shards: Count | None = None
    manager: Annotated[Literal["auto", "base", "subprocess", "native"], _ANY_CASE] = "auto"
    per_worker: Count | None = None
    start_timeout: Timeout = "auto"
    reset_timeout: Timeout = "auto"
    step_timeout: Timeout = "auto"
    restore_timeout: Annotated[NonNegative, Field(le=1e6)] = 120.0
    max_retry: CountOrZero = 3
    normalize: Annotated[bool | Literal["auto", "obs", "reward"], _switch("auto", "obs", "reward")] = "auto"
    take_over_wrappers: bool = True
    scale_returns_to: Positive | None = None
    clip_reward: Positive | None = None
    score_key: str | None = None
    info_keys: Annotated[list[str], _ONE_OR_MORE] = []
    step_info_keys: Annotated[list[str], _ONE_OR_MORE] = []


class Model(_Section):
    hidden: list[Count] = [64, 64]
    actor_hidden: list[Count] = []
    critic_hidden: list[Count] = []
    activation: Annotated[Literal["tanh", "relu"], _ANY_CASE] = "tanh"
    shared: bool = False
    module: _ImportName | None = None
    encoder: Annotated[str, _import_name("auto", "mlp", "cnn", "lstm")] = "auto"
    cnn_channels: Annotated[Count, Field(le=1024)] | None = None
    scale_inputs: bool = True
    rnn: Annotated[Literal["lstm", "gru"] | None, _ANY_CASE] = None
    rnn_size: Count = 64
    log_std: Number = 0.0


class Eps(_Section):
    start: Share = 1.0
    end: Share = 0.05
    fraction: Share = 0.1


class Collect(_Section):
    n_sample: Count = 2048
    max_policy_lag: Annotated[CountOrZero, Field(le=64)] = 0
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$"), _ANY_CASE] = "cpu"
    eps: Eps = Field(default_factory=Eps)


class Learn(_Section):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), _ANY_CASE] = "auto"
    threads: Annotated[Count, Field(le=1024)] | None = None
    compile: Annotated[bool | Literal["auto"], _switch("auto")] = "auto"
    precision: Annotated[Literal["float32", "tf32", "bf16"], _ANY_CASE] = "float32"
    train_mode: bool = False
    batch_size: Count | None = 64
    epochs: Annotated[Count, Field(le=100_000)] = 10
    sequence_length: Count = 32
    updates: Annotated[Count, Field(le=1_000_000)] = 1
    learning_rate: Scheduled = 3e-4
    weight_decay: NonNegative = 0.0
    discount: Share = 0.99
    gae_lambda: Share = 0.95
    recompute_advantage: bool = False
    max_grad_norm: Positive | None = 0.5
    critic_warmup: CountOrZero = 0


class Replay(_Section):
    size: Count = 100_000
    warmup: CountOrZero = 1000
    nstep: Annotated[Count, Field(le=64)] = 1
    prioritized: bool = False
    alpha: Share = 0.6
    beta: Scheduled = Field(default_factory=lambda: Schedule(start=0.4, end=1.0))
    on_device: bool = True
    data_share: Annotated[Share, Field(gt=0, lt=1)] = 0.5
    burn_in: Annotated[CountOrZero, Field(le=1000)] = 8
    hindsight: Annotated[Share | bool, WrapValidator(_switch_or_share)] = False


class Eval(_Section):
    every: Count | None = 10_000
    episodes: Count = 10
    sample: bool = False
    stop_value: Number | None = None
    lag: Annotated[CountOrZero, Field(le=64)] = 0
    max_episode_steps: Count = 100_000
    held_out: Annotated[Share, Field(lt=1)] = 0.1


class SelfPlay(_Section):
    every: Count = 20_000
    pool: Annotated[Count, Field(le=1000)] = 20
    latest: Share = 0.5
    sides: list[Annotated[list[_Name], _ONE_OR_MORE]] = []
    opponents: Annotated[list[str], _ONE_OR_MORE, Field(min_length=1)] = ["random"]


class Agents(_Section):
    policies: dict[str, _Name] = {}
    train: Annotated[list[_Name] | None, _ONE_OR_MORE] = None
    settings: dict[str, dict[str, Any]] = {}
    tell_apart: bool = True
    self_play: Annotated[SelfPlay | None, BeforeValidator(_on_or_off)] = None


class Checkpoint(_Section):
    every: Count | None = 100_000
    every_s: Positive | None = 300.0


class Log(_Section):
    every: Count | None = 1000
    tensorboard: bool = True


class Config(_Section):
    algo: str
    seed: CountOrZero = 0
    max_env_step: Count = 100_000
    max_train_iter: Count | None = None
    run_dir: str | None = None
    init_from: str | None = None
    data: Annotated[list[str], _ONE_OR_MORE] = []
    use: Annotated[list[_ImportName], _ONE_OR_MORE] = []
    env: Env = Field(default_factory=Env)
    agents: Agents = Field(default_factory=Agents)
    model: Model = Field(default_factory=Model)
    collect: Collect = Field(default_factory=Collect)
    learn: Learn = Field(default_factory=Learn)
    replay: Replay = Field(default_factory=Replay)
    eval: Eval = Field(default_factory=Eval)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    log: Log = Field(default_factory=Log)
    user: dict[str, Any] = {}


SECTIONS = {name for name, field in Config.model_fields.items() if field.default_factory} | {"user"}


def known_keys(section: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += known_keys(field.annotation, f"{prefix}{name}.")
    return keys
