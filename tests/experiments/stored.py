"""Run folders with given scores, as if runs had written them."""

from ding_like.run.folder import RunFolder


def stored_run(name, scores, status="finished", weights=None, **config):
    folder = RunFolder.create(str(name), "")
    folder.write_config({"algo": "ppo", "env": {"id": "Toy"}, **config})
    folder.append_metrics([{"env_step": 10 * (1 + step), "eval/return": score} for step, score in enumerate(scores)])
    if status:
        summary = {"status": status, "env_step": 10 * len(scores), "eval_return": scores[-1]}
        folder.write_summary(summary | {"weights_sha256": weights})
    folder.close()
    return folder


def stored_group(name, scores, **config):
    return [stored_run(f"{name}/{seed}", [0, score], seed=seed, **config) for seed, score in enumerate(scores)]
