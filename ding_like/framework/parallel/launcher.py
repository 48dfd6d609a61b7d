"""Runs a function on nodes: as the run's only launcher, as the first of several, or as one that joins."""

import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ding_like.errors import PayloadError
from ding_like.framework.parallel.hosts.accept import gather
from ding_like.framework.parallel.hosts.agent import Agent
from ding_like.framework.parallel.hosts.guest_listener import GuestListener
from ding_like.framework.parallel.hosts.guests import Guests
from ding_like.framework.parallel.hosts.join import join
from ding_like.framework.parallel.hosts.remote import RemoteNodes, conclude, concluding
from ding_like.framework.parallel.launch.folder_writer import holding_folders
from ding_like.framework.parallel.launch.local_nodes import LocalNodes
from ding_like.framework.parallel.launch.processes import refuse_launch_on_import, script_is_a_file
from ding_like.framework.parallel.launch.recovery import Losses
from ding_like.framework.parallel.launch.settings import Launch
from ding_like.framework.parallel.supervisor import Run, Supervisor
from ding_like.framework.parallel.transport.pickling import dumps
from ding_like.system.console import console
from ding_like.system.interrupts import signal_again
from ding_like.system.signal_wakeup import SignalWakeup


class _Job(NamedTuple):
    """The function and its arguments. A pickling error's key path starts with one of these field names."""

    main: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Offer(NamedTuple):
    """What `ditask join` gets: `main`, to run in a copy of the folder `package`."""

    main: Callable[[], object]
    package: Path


@console.held()
@holding_folders()
def run_nodes(
    launch: Launch,
    main: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    on_call: Callable[[Any], object] | None = None,
    offer: Offer | None = None,
) -> list[Any]:
    """Run `main` on every node, and return the results of this launcher's nodes. `on_call` serves `call_launcher`."""
    refuse_launch_on_import()
    job, token = pickle_job(launch, main, args, kwargs), launch.choose_token()
    if launch.joins:
        connection, name, order = join(launch, token)
        results = Agent(launch, job, token, connection, name).serve(order)
    else:
        remote: list[RemoteNodes] = []
        with closing(Guests()) as guests, concluding(lambda: [*remote, *guests.groups]), ExitStack() as cleanup:
            if launch.size > launch.workers:
                gather(launch, token, remote)
            guests.number_from(max(_members(launch, remote)) + 1)
            if offer is not None:
                listener = GuestListener(launch, token, pickle_job(launch, offer.main), offer.package, guests)
                cleanup.callback(listener.close)
            results = supervise(launch, remote, guests, partial(LocalNodes, launch, job, token), on_call)
    return [pickle.loads(results[node]) if results.get(node) else None for node in launch.ids]


def supervise(
    launch: Launch,
    remote: Sequence[RemoteNodes],
    guests: Guests,
    new_local_nodes: Callable[[SignalWakeup, ExitStack], LocalNodes] | None,
    on_call: Callable[[Any], object] | None = None,
) -> dict[int, bytes]:
    """Supervise the run, restarting it as needed. Without `new_local_nodes`, all nodes belong to other launchers."""
    options = replace(launch.options, spread=bool(remote) or launch.elastic)
    run = Run(launch, _members(launch, remote), options, Losses(options.retries), guests, on_call)
    while True:
        wakeup = SignalWakeup()
        with wakeup.armed(), ExitStack() as cleanup:
            supervisor = Supervisor(run, new_local_nodes(wakeup, cleanup) if new_local_nodes else None, remote, wakeup)
            done = supervisor.run()
        if wakeup.signum is not None:
            for group in remote:
                group.signum = wakeup.signum
            conclude([*remote, *guests.groups])  # now, since the signal's default is to end this process
            signal_again(wakeup.signum)
        if done or wakeup.signum is not None:
            return supervisor.results


def _members(launch: Launch, remote: Sequence[RemoteNodes]) -> list[int]:
    return sorted({*launch.ids, *(node for group in remote for node in group.ids)}) if remote else launch.ids


def pickle_job(
    launch: Launch, main: Callable[..., Any], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
) -> bytes:
    job, what = _Job(main, args, kwargs or {}), "main, with its arguments and the globals that it uses,"
    try:
        return dumps(job, what)
    except PayloadError:
        # If the globals of a script's function cannot be pickled, send its name: each node imports the script anyway.
        name = getattr(main, "__name__", "")
        if not (launch.script and script_is_a_file() and getattr(sys.modules["__main__"], name, None) is main):
            raise
        return dumps(job._replace(main=partial(_call_in_script, name)), what)


def _call_in_script(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(sys.modules["__main__"], name)(*args, **kwargs)
