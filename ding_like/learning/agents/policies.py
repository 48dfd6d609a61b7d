"""`Policies`: the policies of an env with several agents, in the place that one policy has in a pipeline."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ding_like.config.algorithms import STOCK, class_named
from ding_like.config.by_policy import config_for, is_new_run, note_in_run_config, own_settings
from ding_like.envs.agents import listed
from ding_like.envs.spaces import AGENT_INDEX, IS_PRESENT, TEAM_STATE, Spaces
from ding_like.errors import ConfigError
from ding_like.learning.agents import assignment
from ding_like.learning.agents.fixed_players import fixed_player, snapshot_of_run
from ding_like.learning.agents.players import Players
from ding_like.learning.agents.view import spaces_for
from ding_like.learning.policy import Policy, policy_class
from ding_like.learning.weights import sha256
from ding_like.model.layers import Array
from ding_like.run.options import current_options
from ding_like.run.plain_config import plain
from ding_like.values.tree import Tree

logger = logging.getLogger("ding_like")

Build = Callable[[Any, Spaces], Policy]


class Policies:
    """Builds the policies that the config's `agents` asks for.

    `build` has, by a policy's name, its class, or a function of `(cfg, spaces)` that makes it.
    """

    def __init__(self, cfg: Any, spaces: Spaces, build: Mapping[str, Build] | None = None) -> None:
        if spaces.agents is None:
            raise ConfigError("Policies is for an env with several agents. Build this env's one policy by its class.")
        self.cfg, self.spaces, self.agents, build = cfg, spaces, spaces.agents, build or {}
        mapping = plain(cfg.agents.policies)
        if is_new_run(cfg):
            assignment.refuse_mistyped(mapping)
        self.players = assignment.assign(self.agents, mapping)
        """The name of each agent's policy, or of its fixed player."""
        members = assignment.members_by_policy(self.agents, self.players)
        assignment.check_names(build, list(members), "Policies' `build`")
        trained = assignment.trained_among(list(members), cfg.agents)
        note_in_run_config(cfg, "policies", self.players)
        shares_config = len(members) == 1 and not cfg.agents.settings
        self.by_name = {name: self._built(name, own, build.get(name), shares_config) for name, own in members.items()}
        self.trained = {name: self.by_name[name] for name in trained}
        self.sides = assignment.sides_of(self.agents, {name: members[name] for name in trained}, cfg.agents.self_play)
        self._check_self_play()
        kinds = [sorted(self.agents.places[self.agents.index(it)][0].keys for it in side) for side in self.sides]
        self.is_symmetric = all(it == kinds[0] for it in kinds)
        """Whether all sides have the same spaces. Otherwise one may always have the higher return, and so win."""
        if apart := {name: own_settings(cfg, it.cfg) for name, it in self.by_name.items() if it.cfg is not cfg}:
            note_in_run_config(cfg, "settings", apart)
        self.needs_eps = any(it.needs_eps for it in self.trained.values())
        self.warms_up_at_random = any(it.warms_up_at_random for it in self.trained.values())
        self.needs_opponents = bool(cfg.agents.self_play) or not self.trained.keys() >= set(self.players.values())
        """Whether the pipeline needs `opponent_handler`."""
        self.collect_mode = Players(self, {name: it.collect_mode for name, it in self.by_name.items()}, True)
        self.eval_mode = Players(self, {name: it.eval_mode for name, it in self.by_name.items()}, False)
        self.learn_mode = Learners(self.by_name)
        if current_options().speaks:
            logger.info("%s", self._described())

    def noise(self, rng: np.random.Generator, steps: int) -> Array:
        """For one env, a record with each trained policy's `[agents, ...]` noise for each step."""
        each = {name: [it.noise(rng, steps) for _ in it.spaces.members] for name, it in self.trained.items()}
        drawn = {name: np.stack(parts, 1) for name, parts in each.items()}
        records = np.empty(steps, [(name, it.dtype, it.shape[1:]) for name, it in drawn.items()])
        for name, values in drawn.items():
            records[name] = values
        return records

    def explore(self, out: Tree, noise: Array, **settings: Tree) -> Tree:
        return self.collect_mode.explore(out, noise, **settings)

    def check_players(self, known: Tree) -> Tree:
        """Raise if a fixed player or opponent cannot play. Return a snapshot of each run among them, unless `known`."""
        self_play, trained = self.cfg.agents.self_play, [name for side in self.sides for name in side]
        pairs = [(name, it) for name, it in self.players.items() if assignment.is_fixed(it)]
        pairs += [(name, it) for it in (self_play.opponents if self_play else ()) for name in trained]
        named = dict.fromkeys(it for _, it in pairs if assignment.is_run(it))
        runs = {it: known.get(it) or snapshot_of_run(it) for it in named}
        for name, player in pairs:
            fixed_player(self.agents, name, player, runs, False)
        return runs

    def _built(self, name: str, members: tuple[str, ...], build: Build | None, shares_config: bool) -> Policy:
        algo = _algo_of(build) if isinstance(build, type) else None
        cfg = self.cfg if shares_config and algo in (None, self.cfg.algo) else config_for(self.cfg, name, algo)
        kind = policy_class(cfg.algo)
        if kind.trains_as_team and self.agents.takes_turns:
            raise ConfigError(f"{cfg.algo} needs agents that act at once, but these take turns. Use the parallel_env.")
        wanted = {AGENT_INDEX: cfg.agents.tell_apart and len(members) > 1, IS_PRESENT: kind.trains_as_team}
        added = [key for key, is_wanted in (wanted | {TEAM_STATE: kind.sees_team_state}).items() if is_wanted]
        try:
            return (build or kind)(cfg, spaces_for(self.agents, members, added))
        except ConfigError as error:
            hint = f" For this policy that key is agents.settings.{name}.algo." * ("Set algo" in str(error))
            raise ConfigError(f"for the policy {name!r}, which plays {listed(members)}, {error}{hint}") from None

    def _check_self_play(self) -> None:
        if not self.cfg.agents.self_play:
            return
        if len(self.sides) < 2:
            raise ConfigError(f"agents.self_play needs two sides that train, but has only {listed(self.sides[0])}")
        for name, policy in self.trained.items():
            if policy.trains_as_team and not any({*policy.spaces.members} <= {*side} for side in self.sides):
                raise ConfigError(
                    f"the policy {name!r} trains its agents as one team, but agents.self_play has them on different "
                    "sides. Give each side a policy of its own in agents.policies."
                )

    def _described(self) -> str:
        lines = []
        for player in dict.fromkeys(self.players.values()):
            how = f" ({self.trained[player].cfg.algo})" if player in self.trained else " (not trained)"
            agents = [name for name, it in self.players.items() if it == player]
            lines.append(f"{player!r}{how} plays {listed(agents)}")
        if any(it.sees_team_state for it in self.trained.values()):
            lines.append(f"the team's state is {'all observations' if self.agents.state is None else 'env.state()'}")
        return f"Policies: {'; '.join(lines)}."


class Learners:
    """The policies' learners together, for a saver."""

    def __init__(self, policies: dict[str, Policy]) -> None:
        self._each = {name: policy.learn_mode for name, policy in policies.items()}

    def snapshot(self) -> Tree:
        return {name: learner.snapshot() for name, learner in self._each.items()}

    def state_dict(self) -> Tree:
        return {"policies": {name: learner.state_dict() for name, learner in self._each.items()}}

    def load_state_dict(self, state: Tree) -> None:
        for name, learner in self._each.items():
            learner.load_state_dict(state["policies"][name])

    def facts(self) -> Tree:
        each = {name: learner.facts() for name, learner in self._each.items()}
        hashes = {name: np.frombuffer(it["weights_sha256"].encode(), np.uint8) for name, it in each.items()}
        capture = {f"{name}: {what}": counts for name, it in each.items() for what, counts in it["capture"].items()}
        return next(iter(each.values())) | {"weights_sha256": sha256(hashes), "capture": capture}


def _algo_of(kind: type) -> str:
    return next((name for name in STOCK if class_named(name) is kind), f"{kind.__module__}:{kind.__name__}")
