"""`collect_mode` and `eval_mode` for several agents: one actor for the joint env, made of all the players."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ding_like.config.seeds import generator
from ding_like.envs.agents import ACTS, APPEARED, RETURN, TERMINATED, TRUNCATED, listed
from ding_like.envs.scores import Episode, Results
from ding_like.errors import PipelineError, UsageError
from ding_like.learning.actor import Actor
from ding_like.learning.agents.assignment import is_fixed, is_run
from ding_like.learning.agents.fixed_players import ModelPlayer, Player, Turn, fixed_player, memory_in, snapshot_of_run
from ding_like.learning.agents.view import View
from ding_like.learning.shards import Shard
from ding_like.model.layers import Array
from ding_like.values.tree import Tree, map_leaves

if TYPE_CHECKING:
    from ding_like.learning.agents.policies import Policies

_NO_MATCH = -1
"""The side in an episode in which the trained policies play all of their agents."""


class Players:
    """Does for a `RolloutLoop` what an `Actor` does for one agent."""

    def __init__(self, policies: "Policies", actors: dict[str, Actor], collects: bool) -> None:
        self.policy, self.actors, self._collects = policies, actors, collects
        self._agents = agents = policies.agents
        self.views = {
            name: View(agents, it.spaces.members, it.spaces, collects) for name, it in policies.trained.items()
        }
        self._is_trained = np.isin(list(policies.players.values()), list(policies.trained))
        self._take_sides(policies.sides)
        self._players: dict[tuple[Any, int], Player] = {}
        self._pool_actors: dict[tuple[int, str], Actor] = {}
        self._bits = np.random.Philox(key=int(generator(policies.cfg.seed, "players", collects).integers(2**63)))
        self._rng, self._first_state = np.random.Generator(self._bits), self._bits.state
        self.runs: Tree = {}
        self.pool: dict[int, Tree] = {}
        self.opponents: Sequence[int | str] = ()
        """If set, each episode is a match against one of these in turn: ids in the pool, or fixed players."""
        self._rivals: list[str] = []
        """The agents that no trained policy plays, if an opponent takes their players' place."""

    @property
    def needs_state(self) -> bool:
        return any(view.needs_state for view in self.views.values())

    def rows_per_env(self, name: str) -> int:
        return 1 if self._agents.takes_turns else len(self.views[name].agents)

    def load(self, weights: Tree | None, first_iteration: bool = False) -> None:
        for name, actor in self.actors.items():
            if first_iteration and weights is None:
                continue
            if not (isinstance(weights, dict) and name in weights):
                raise PipelineError(
                    f"ctx.weights has no snapshot of the policy {name!r}. Give it a trainer, through for_policy, or "
                    "leave it out of agents.train and add opponent_handler."
                )
            actor.load(weights[name])

    def load_opponents(self, opponents: Tree) -> None:
        self.runs, self.pool = opponents["runs"], opponents["pool"]
        if gone := {number for number, _ in self._pool_actors} - self.pool.keys():
            self._pool_actors = {key: it for key, it in self._pool_actors.items() if key[0] not in gone}
            self._players = {key: it for key, it in self._players.items() if key[0] not in gone}

    def load_saved(self, checkpoint: Tree) -> None:
        self.runs = dict(checkpoint["runs"])
        for name, actor in self.actors.items():
            actor.load_saved(checkpoint["policies"][name])

    def meet(self, opponent: str) -> None:
        """From now on play matches against this fixed player.

        It takes each side in turn. If the run had untrained players, and no self-play, it takes their place instead.
        """
        names, self.opponents = self._agents.names, [opponent]
        if is_run(opponent):
            self.runs[opponent] = snapshot_of_run(opponent)
        if not (self.policy.cfg.agents.self_play or self._is_trained.all()):
            self._rivals = [name for name, is_trained in zip(names, self._is_trained, strict=True) if not is_trained]
            self._take_sides([[name for name in names if name not in self._rivals]])
        elif len(self._sides) < 2:
            raise UsageError(f"a match needs two sides, but the run has only {listed(self._sides[0])}")

    def blank_memory(self, count: int) -> Tree:
        state = {key: np.zeros(count, np.int64) for key in ("env", "episode", "step", "side", "opponent")}
        is_new = np.ones((count, len(self._agents.names)), bool)
        return {"state": state | {"is_new": is_new}, "first": np.ones(count, bool)}

    def begin(self, inputs: Tree, envs: range, run: int) -> None:
        inputs["first"].fill(True)
        inputs["state"]["env"][:], inputs["state"]["episode"][:] = envs, run - 1

    def forward(self, inputs: Tree, shards: Sequence[Shard] = (), without: tuple[str, ...] = ()) -> Tree:
        """The trained policies' outputs, and a joint action in which the other players have already chosen."""
        joint, state = inputs["obs"], inputs["state"]
        status = joint["status"]
        state["is_new"] |= status[:, TERMINATED] | status[:, TRUNCATED]
        for env in np.flatnonzero(inputs["first"]).tolist():
            self._begin_episode(state, env)
        learns = status[:, ACTS] & self._in_side[state["side"]]
        action = np.zeros((len(status), self._agents.kinds[-1].columns.stop), np.float32)
        if (others := status[:, ACTS] & ~learns).any():
            self._let_others_act(others, joint, state, action)
        passes = {name: self._pass(name, learns, joint, state, shards) for name in self.views}
        for shard in shards:
            shard.passes += 1
        state["is_new"] &= ~status[:, ACTS]
        state["step"] += 1
        return {"action": action, "learns": learns, "passes": passes}

    def explore(self, out: Tree, noise: Array, **settings: Tree) -> Tree:
        """The joint action, and what each policy's `explore` gave under its own `settings`."""
        chosen = {}
        for name, (picked, outputs, memory) in out["passes"].items():
            own = self.policy.trained[name].explore(outputs, _rows(noise[name], picked), **settings.get(name, {}))
            self._put(name, own["action"], out)
            chosen[name] = map_leaves(lambda leaf: leaf.reshape(len(noise), -1, *leaf.shape[1:]), own | memory)
        return {"action": out["action"], "learns": out["learns"], "chosen": chosen}

    def choose(self, out: Tree, noise: Array | None) -> Array:
        for name, (picked, outputs, _) in out["passes"].items():
            self._put(
                name, self.actors[name].choose(outputs, None if noise is None else _rows(noise[name], picked)), out
            )
        action: Array = out["action"]
        return action

    def scored(self, episodes: list[Episode], inputs: Tree, outcome: Tree) -> list[Episode]:
        """Add each agent's return to the episodes that the last step has ended, and score them by the trained ones."""
        return [self._scored(episode, inputs["state"], outcome["next_obs"]) for episode in episodes]

    def player(self, opponent: int | str | None, agent: int) -> Player:
        """Who plays an agent in place of a trained policy: an opponent, or else the one that the config names."""
        if (opponent, agent) not in self._players:
            agents, cfg, name = self._agents, self.policy.cfg, self._agents.names[agent]
            named = self.policy.players[name]
            if isinstance(opponent, int):
                made: Player = ModelPlayer(agents, name, self._pool_actor(opponent, named), f"pool {named}", True)
            elif opponent is not None or is_fixed(named):
                made = fixed_player(agents, name, opponent or named, self.runs, opponent is not None)
            else:
                made = ModelPlayer(agents, name, self.actors[named], named, cfg.eval.sample)
            self._players[opponent, agent] = made
        return self._players[opponent, agent]

    def _take_sides(self, sides: list[list[str]]) -> None:
        self._sides = sides
        self._in_side = np.array([*(np.isin(self._agents.names, side) for side in sides), self._is_trained])
        """Which agents the trained policies play on each side, and last under `_NO_MATCH`."""

    def _begin_episode(self, state: Tree, env: int) -> None:
        state["is_new"][env], state["step"][env], state["side"][env] = True, 0, _NO_MATCH
        state["episode"][env] += 1
        index, episode, sides = state["env"][env], state["episode"][env], len(self._sides)
        if self.opponents:  # an evaluation, whose envs are all here. `opponent` is a place in that list
            number = episode * len(state["env"]) + index
            state["side"][env], state["opponent"][env] = number % sides, number // sides % len(self.opponents)
        elif self._collects and self.pool and (self_play := self.policy.cfg.agents.self_play):
            with_itself, share = self._rng_for(state, len(self._agents.names), env).random(2)
            if with_itself >= self_play.latest:
                odds = np.cumsum([member["odds"] for member in self.pool.values()])
                state["side"][env] = (index + episode) % sides
                state["opponent"][env] = list(self.pool)[odds.searchsorted(share * odds[-1])]

    def _opponent_in(self, state: Tree, env: int) -> int | str | None:
        if state["side"][env] == _NO_MATCH:
            return None
        return self.opponents[state["opponent"][env]] if self.opponents else int(state["opponent"][env])

    def _let_others_act(self, others: Array, joint: Tree, state: Tree, action: Array) -> None:
        envs_by_player = defaultdict(list)
        for env, agent in np.argwhere(others).tolist():
            opponent = self._opponent_in(state, env) if self._is_trained[agent] or self._rivals else None
            if isinstance(opponent, int) and opponent not in self.pool:  # it has been dropped during the episode
                opponent = max(self.pool)
            envs_by_player[opponent, agent].append(env)
        for (opponent, agent), envs in envs_by_player.items():
            turn = Turn(joint, np.array(envs), agent, state, partial(self._rng_for, state, agent))
            kind, row = self._agents.places[agent]
            kind.actions_in(action)[envs, row] = np.reshape(self.player(opponent, agent).act(turn), (len(envs), -1))

    def _pass(self, name: str, learns: Array, joint: Tree, state: Tree, shards: Sequence[Shard]) -> tuple[Any, ...]:
        """Every env has the same rows in the pass, whoever acts in it, so that its result has the same bits."""
        view, actor, count = self.views[name], self.actors[name], self.rows_per_env(name)
        acts = learns[:, view.agents]
        picked = acts.argmax(1) if self._agents.takes_turns else None
        inputs = map_leaves(lambda leaf: _rows(leaf, picked).copy(), view.seen(joint))
        widened = [shard.widened(count, int(view.agents[0])) for shard in shards]
        if actor.policy.memory is None:
            return picked, actor.forward(inputs, widened), {}
        memory = memory_in(state, name, actor)
        if actor.policy.trains_as_team:  # its replay knows only where the whole team begins
            for key, leaf in actor.blank_memory(1)["state"].items():
                memory[key][state["is_new"]] = leaf
        before = map_leaves(
            lambda leaf: _rows(leaf[:, view.agents], picked), {"state": memory, "first": state["is_new"]}
        )
        inputs |= map_leaves(np.copy, before)
        outputs, (envs, slots) = actor.forward(inputs, widened), acts.nonzero()
        for key, leaf in memory.items():
            leaf[envs, view.agents[slots]] = inputs["state"][key][_rows(acts, picked)]
        return picked, outputs, before

    def _put(self, name: str, chosen: Array, out: Tree) -> None:
        view = self.views[name]
        acts, joint = out["learns"][:, view.agents, None], view.kind.actions_in(out["action"])
        joint[:, view.rows] = np.where(acts, chosen.reshape(len(acts), -1, joint.shape[2]), joint[:, view.rows])

    def _pool_actor(self, number: int, name: str) -> Actor:
        if (number, name) not in self._pool_actors:
            self._pool_actors[number, name] = actor = Actor(self.actors[name].policy, self.actors[name].model)
            actor.load(self.pool[number]["weights"][name])
        return self._pool_actors[number, name]

    def _rng_for(self, state: Tree, agent: int, env: int) -> np.random.Generator:
        counter = np.array([agent << 48, state["step"][env], state["episode"][env], state["env"][env]], np.uint64)
        self._bits.state = self._first_state | {"state": self._first_state["state"] | {"counter": counter}}
        return self._rng

    def _scored(self, episode: Episode, state: Tree, joint: Tree) -> Episode:
        env, names, policies = episode.env - state["env"][0], self._agents.names, self.policy
        pairs = zip(names, joint["rewards"][env, RETURN].tolist(), joint["status"][env, APPEARED], strict=True)
        returns = {name: value for name, value, has_appeared in pairs if has_appeared}
        is_ours = self._in_side[state["side"][env]]
        ours = {name: returns[name] for name, flag in zip(names, is_ours, strict=True) if flag and name in returns}
        teams: dict[str, float] = {}
        for name, value in ours.items():
            teams[policies.players[name]] = teams.get(policies.players[name], 0.0) + value
        score, results = _mean(ours, ours), Results(returns, teams)
        if (opponent := self._opponent_in(state, env)) is not None:
            rivals = [side for place, side in enumerate([*self._sides, self._rivals]) if place != state["side"][env]]
            best = max((mean for side in rivals if not math.isnan(mean := _mean(returns, side))), default=-math.inf)
            results = Results(ours, teams, opponent, (1 + (score > best) - (score < best)) / 2)
        elif policies.cfg.agents.self_play:  # a return against itself says nothing
            score, results = math.nan, Results({}, {})
        return episode._replace(score=episode.score if policies.cfg.env.score_key else score, agents=results)


def _rows(leaf: Array, picked: Array | None) -> Array:
    """From `[N, agents, ...]` to the rows of a pass: all of them, or the picked agent of each env."""
    rows: Array = leaf.reshape(-1, *leaf.shape[2:]) if picked is None else leaf[np.arange(len(leaf)), picked]
    return rows


def _mean(returns: dict[str, float], names: Any) -> float:
    values = [returns[name] for name in names if name in returns]
    return sum(values) / len(values) if values else math.nan
