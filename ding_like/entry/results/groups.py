"""Groups runs by the settings in which they differ."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ding_like.config.layers import merged
from ding_like.config.schema import Config
from ding_like.config.sources import read_file
from ding_like.run.folder import CONFIG, PLAN, RunFolder
from ding_like.values.tree import leaves

Settings = dict[str, Any]
_NO_DIFFERENCE = ("seed.", "run_dir.", "checkpoint.", "log.", "learn.threads.", "env.per_worker.", "env.shards.")
_HEADLINE = ("run", "algo", "env.id")
_PIPELINE = "pipeline"


class Group(NamedTuple):
    label: str
    settings: Settings
    """Those that tell it from the other groups."""
    members: list[int]

    @property
    def differences(self) -> str:
        """The label without the algorithm and the env."""
        return label_of({key: value for key, value in self.settings.items() if key not in _HEADLINE})


def read_settings(folder: RunFolder) -> Settings:
    """The run's config by dotted keys, with the names of its middleware. A run without a config has only its name."""
    if not (folder.path / CONFIG).exists():
        return {"run": folder.path.name}
    # A run from before a key existed had its default.
    settings = dict(leaves(merged(Config(algo="").model_dump(), read_file(folder.path / CONFIG))))
    if stages := folder.read_json(PLAN):
        settings[_PIPELINE] = [name for stage in stages for name in stage["middleware"]]
    return settings


def that_matter(settings: Mapping[str, Any]) -> Settings:
    """Without the seed, and without the keys that change only a run's speed, its rounding or its files."""
    kept = {key: value for key, value in settings.items() if not f"{key}.".startswith(_NO_DIFFERENCE)}
    return kept | ({"env.manager": "auto"} if kept.get("env.manager") in ("base", "subprocess") else {})


def group_runs(runs: Sequence[Settings]) -> tuple[str, list[Group]]:
    """Return a title of what all runs share, and the groups of runs that differ only in their seed."""
    runs = list(map(that_matter, runs))
    if not all(_PIPELINE in run for run in runs if "run" not in run):  # earlier versions stored no plan
        runs = [{key: value for key, value in run.items() if key != _PIPELINE} for run in runs]
    headline = [key for key in _differing(runs) if key in _HEADLINE]
    # Another algorithm or env brings dozens of other defaults, so keys count only among runs that share both.
    groups = []
    for family in _alike(runs, range(len(runs)), _HEADLINE):
        keys = _differing([runs[it] for it in family])
        common = set.intersection(*(set(runs[it].get(_PIPELINE, ())) for it in family))
        for members in _alike(runs, family, keys):
            own = {key: runs[members[0]][key] for key in [*headline, *keys] if key in runs[members[0]]}
            if _PIPELINE in own and "use" in own:
                del own[_PIPELINE]
            elif extra := [name for name in own.get(_PIPELINE, ()) if name not in common]:
                own[_PIPELINE] = [*extra, "..."]
            groups.append(Group(label_of(own), own, members))
    title = " on ".join(str(runs[0][key]) for key in _HEADLINE if key not in headline and runs and runs[0].get(key))
    return title, [group._replace(label=group.label or title) for group in groups]


def label_of(settings: Mapping[str, Any]) -> str:
    return ", ".join(as_text(it) if key in _HEADLINE else f"{key} = {as_text(it)}" for key, it in settings.items())


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _differing(runs: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run)
    return [key for key in keys if len({repr(run.get(key)) for run in runs}) > 1]


def _alike(runs: Sequence[Settings], among: Sequence[int], keys: Sequence[str]) -> list[list[int]]:
    found: defaultdict[str, list[int]] = defaultdict(list)
    for place in among:
        found[repr([runs[place].get(key) for key in keys])].append(place)
    return list(found.values())
