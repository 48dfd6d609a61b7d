"""From a platform's variables to a launch. `tests/cluster` runs the platforms themselves."""

import json
from pathlib import Path

import pytest
import yaml

from ding_like.entry import cli
from ding_like.entry.launching import launch_of, ray_runner
from ding_like.entry.platforms.slurm import expand_hosts, find_ranks
from ding_like.entry.platforms.spec import read_spec
from ding_like.errors import UsageError
from tests.support import EXAMPLES, ditask

SLURM = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "cpu[09-10],gpu1",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
}
PODS = {"DI_NODES": "a, b,c", "DI_RANK": "1"}


def flags_of(*flags):
    return cli.train.make_context("train", list(flags)).params


@pytest.fixture
def launch(monkeypatch):
    def build(variables, *flags):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return launch_of(given := flags_of(*flags), read_spec(given["platform_spec"]), ())

    return build


def test_slurms_host_lists():
    assert expand_hosts("a,n[08-10,3],r[1-2]c[1,5]-ib") == [
        *["a", "n08", "n09", "n10", "n3"],
        *["r1c1-ib", "r1c5-ib", "r2c1-ib", "r2c5-ib"],
    ]


def test_slurms_layouts_and_ports():
    def ranks(**more):
        return find_ranks(SLURM | {"SLURM_PROCID": "0"} | more)

    assert ranks().hosts == ["cpu09", "cpu09", "cpu10", "cpu10", "gpu1"]
    assert ranks(SLURM_DISTRIBUTION="cyclic:block").hosts == ["cpu09", "cpu10", "gpu1", "cpu09", "cpu10"]
    assert ranks(SLURM_STEP_RESV_PORTS="12001-12003").port == 12001
    assert len({ranks().port, ranks(SLURM_JOB_ID="42").port, ranks(SLURM_STEP_ID="1").port}) == 3


def test_a_slurm_task_knows_its_nodes_and_the_first_task(launch):
    own = launch(SLURM | {"SLURM_PROCID": "3"}, "--platform=slurm", "--parallel-workers=2", "--ports=7000")
    assert (own.ids, own.size, own.targets, own.ports) == ([6, 7], 10, ["tcp://cpu09:7000"], [7002, 7003])


def test_attach_to_names_another_interface_of_the_first_task(launch):
    flags = "--platform=slurm", "--attach-to=tcp://cpu09-ib:7000"
    first, second = (launch(SLURM | {"SLURM_PROCID": rank}, *flags) for rank in "04")
    assert (first.joins, first.meeting_ports, second.targets) == (False, [7000], ["tcp://cpu09-ib:7000"])


def test_only_a_requeued_job_with_a_run_resumes(launch):
    def resumes(restarts):
        variables = SLURM | {"SLURM_PROCID": "0", "SLURM_RESTART_COUNT": restarts}
        return launch(variables, "--platform=slurm").options.resume

    assert not resumes("1")
    Path("runs/slurm-41/ckpt").mkdir(parents=True)
    assert [resumes("0"), resumes("1")] == [False, True]


@pytest.mark.parametrize("in_file", [False, True])
def test_a_spec_gives_each_rank_its_flags(launch, in_file):
    tasks = [
        {"ports": 8000.0, "node_ids": 10, "labels": None},
        {"address": "10.0.0.2", "node_ids": "11", "attach_to": "$node.10,$node.2", "labels": "fast,big"},
        {},
    ]
    spec = json.dumps({"type": "k8s", "tasks": tasks})
    Path("spec.json").write_text(spec, encoding="utf-8-sig")
    flags = "--platform=k8s", "--labels=all", "--platform-spec", "spec.json" if in_file else spec
    own = launch(PODS, *flags, "--topology=alone")
    assert (own.ids, own.address, own.joins) == ([11], "10.0.0.2", False)
    assert (own.targets, own.options.labels) == (["tcp://a:8000", "tcp://c:50515"], {"all", "fast", "big"})
    assert launch(PODS, *flags).targets == ["tcp://a:8000"]


@pytest.mark.parametrize(
    ("variables", "flags", "said"),
    [
        ({}, ["--platform=slurm"], "Start it as `srun ditask"),
        (SLURM | {"SLURM_PROCID": "x"}, ["--platform=slurm"], "cannot read Slurm's variables"),
        ({}, ["--platform=k8s"], "needs DI_NODES and DI_RANK"),
        (PODS | {"DI_RANK": "3"}, ["--platform=k8s"], "DI_RANK should be a rank from 0 to 2"),
        ({"JOB_COMPLETION_INDEX": "0"}, ["--platform=k8s"], "give --world-size"),
        (PODS, ["--platform=k8s", "--world-size=4"], "there are 3 ranks"),
        (PODS, ["--platform=k8s", "--node-ids=4"], "no --node-ids"),
        (PODS, ["--platform=k8s", '--platform-spec={"tasks": [{}]}'], "has 1 tasks, but there are 3"),
        (PODS, ["--platform=k8s", '--platform-spec={"tasks": [{"port": 1}]}'], "tasks.0.port is no key"),
        (PODS, ["--platform=k8s", '--platform-spec={"tasks": [{}, {"attach_to": "$node.7"}, {}]}'], "no rank has"),
        (PODS, ["--platform=k8s", "--platform-spec={'tasks'"], "cannot be read"),
        ({}, ["--platform-spec={}"], "for a --platform"),
        ({}, ["--platform=ray", "--ports=7000"], "leave --ports out"),
    ],
)
def test_mistakes_are_named(launch, variables, flags, said):
    with pytest.raises(UsageError, match=said):
        launch(variables, *flags)


def test_without_a_ray_cluster_it_says_how_to_start_one(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(UsageError, match="ray start --head"):
        ray_runner(Path(), read_spec(None))


def test_a_ray_node_asks_for_the_most_that_one_of_its_roles_needs():
    from ding_like.entry.platforms.on_ray import requests

    spec = read_spec('{"resources": {"evaluator": {"cpu": 2}, "collector": {"CPU": 0.5, "license": 1}}}')
    assert requests(["learner", "evaluator"], spec, has_gpu=True) == {"CPU": 2, "GPU": 1}
    assert requests(["learner"], spec, has_gpu=False) == {"CPU": 1}
    assert requests(["collector"], spec, has_gpu=True) == {"CPU": 0.5, "license": 1}


def test_the_example_manifests_command_fits_its_job():
    service, job = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    assert pod["subdomain"] == service["metadata"]["name"]
    _, *flags = pod["containers"][0]["args"][0].partition("$(")[0].split()[1:]
    pods = {"DI_NODES": ",".join(f"pod-{index}" for index in range(job["spec"]["completions"])), "DI_RANK": "0"}
    assert "node 15: collector" in ditask(*flags, "--plan", env=pods).stdout
