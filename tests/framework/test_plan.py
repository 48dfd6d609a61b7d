import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ding_like.errors import PipelineError
from ding_like.framework import Role, tag, task
from ding_like.framework.context import Field
from ding_like.framework.parallel.roles import Seat, parse_roles
from ding_like.framework.plan import Plan
from ding_like.framework.tags import Step


def step(name, role=None, reads=(), writes=()):
    def fn(ctx): ...

    fn.__name__ = name
    return Step(tag(role, reads, writes)(fn) if role else fn)


STOCK = [step("collect", Role.COLLECTOR), step("learn", Role.LEARNER), step("score", Role.EVALUATOR)]


@pytest.mark.parametrize(
    ("workers", "roles"),
    [
        (1, "learner+evaluator+collector"),
        (2, "learner+evaluator,collector"),
        (3, "learner,evaluator,collector"),
        (6, "learner,evaluator,collector*4"),
    ],
)
def test_default_roles(workers, roles):
    assert Plan(STOCK, {}, range(workers)).node_roles == parse_roles(roles)


def test_the_first_role_leads_without_a_learner_and_spare_nodes_idle():
    assert Plan([step("a", "x"), step("b", "y")], {}, range(3)).node_roles == [["x"], ["y"], []]


@pytest.mark.parametrize(
    ("steps", "roles", "message"),
    [
        ([step("a", "x", writes=["batch"]), step("b", "y", reads=["bacth"])], None, "b reads ctx.bacth, .*'batch'"),
        ([step("a", "x", reads=["f"]), step("b", "y", writes=["f"])], None, "a reads ctx.f before b .*Move b .*keep"),
        ([step("a", "x", reads=["f"]), step("b")], None, "a reads ctx.f, which nothing writes"),
        ([step("a", "x"), step("b", "y"), step("c"), step("d", "y")], None, "c .untagged.* between b and d"),
        (STOCK, "learner,collector", "score has the role 'evaluator', which no node holds"),
        (STOCK, "learner+evaluator,colector", "Did you mean 'collector'"),
        (STOCK, "learner+evaluator,learner+collector", "one node only"),
    ],
)
def test_refusals_name_the_middleware_and_the_fix(steps, roles, message):
    with pytest.raises(PipelineError, match=message):
        Plan(steps, {}, range(2), roles and parse_roles(roles))


def test_a_lagging_section_cannot_update_a_kept_field():
    steps = [step("a", "x"), step("b", "y", reads=["f"], writes=["f"])]
    steps[1].lag = 1
    assert Plan(steps, {"f": Field(keep=True, merge="sum")}, range(2)).sections[0].lag == 1
    with pytest.raises(PipelineError, match="updates would be lost"):
        Plan(steps, {"f": Field(keep=True)}, range(2))


def test_a_kept_field_may_be_read_before_its_writer():
    plan = Plan([step("a", "x", reads=["f"]), step("b", "y", writes=["f"])], {"f": Field(keep=True)}, range(2))
    assert plan.sections[0].awaited


def test_an_untagged_middleware_may_supply_anything_and_makes_every_reply_awaited():
    steps = [step("a", "x"), step("b", "y", reads=["f"], writes=["g"])]
    assert Plan([step("any"), *steps], {}, range(2)).sections[0].awaited
    assert not Plan([step("w", "x", writes=["f"]), *steps], {}, range(2)).sections[0].awaited


@given(st.integers(0, 200), st.integers(1, 20))
def test_shares_are_contiguous_and_even(total, size):
    shares = [Seat(rank, size).share(total) for rank in range(size)]
    assert [index for share in shares for index in share] == list(range(total))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


names = st.sets(st.sampled_from("pqr"), max_size=2)


@given(
    st.lists(st.tuples(st.sampled_from("xyz"), names, names), min_size=1, max_size=5), st.sets(st.sampled_from("pqr"))
)
def test_an_accepted_plan_computes_what_a_plain_loop_would(declared, kept):
    def build(place, role, reads, writes):
        def fn(ctx):
            value = hash((place, ctx.total_step, *[getattr(ctx, name) for name in sorted(reads)]))
            seen[place].append(value)
            for name in writes:
                setattr(ctx, name, value)

        return tag(role, reads, writes)(fn)

    # Each field has one writer, and each read has a chance of being legal.
    owners = {name: place for place, (_, _, writes) in enumerate(declared) for name in writes}
    steps = [
        build(place, role, reads & owners.keys(), {name for name in writes if owners[name] == place})
        for place, (role, reads, writes) in enumerate(declared)
    ]
    results = []
    for pipeline in (steps, [lambda ctx: [fn(ctx) for fn in steps]]):
        seen = [[] for _ in steps]
        with task.start():
            for name in "pqr":
                task.field(name, 0, keep=name in kept)
            for fn in pipeline:
                task.use(fn)
            try:
                task.run(3)
            except PipelineError:
                assert not any(seen), "a refusal must come before the first step"
                assume(False)
        results.append(seen)
    assert results[0] == results[1]
