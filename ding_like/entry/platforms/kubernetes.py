"""Reads a pod's rank and the list of hosts from what DI-engine's operator or an Indexed Job provides."""

import socket
from collections.abc import Mapping

from ding_like.entry.platforms.ranks import Ranks
from ding_like.errors import UsageError
from ding_like.framework.parallel.launch.settings import as_list
from ding_like.framework.parallel.roles import MAX_NODES

_PORT = 50515


def find_ranks(environ: Mapping[str, str], pods: int | None) -> Ranks:
    """Return this pod's rank and all the hosts. An Indexed Job does not tell its size, so `pods` must give it."""
    if "DI_NODES" in environ:
        hosts = as_list(environ["DI_NODES"])
        return Ranks(_rank(environ, "DI_RANK", len(hosts)), hosts, _PORT)
    if "JOB_COMPLETION_INDEX" not in environ:
        raise UsageError("--platform k8s needs DI_NODES and DI_RANK, or an Indexed Job's JOB_COMPLETION_INDEX")
    if not pods or pods > MAX_NODES:
        raise UsageError("in an Indexed Job, give --world-size: its completions times --parallel-workers")
    rank = _rank(environ, "JOB_COMPLETION_INDEX", pods)
    # The pods are JOB-INDEX.SUBDOMAIN.NAMESPACE.svc.cluster.local, and each has its own full name in /etc/hosts.
    name, dot, domain = socket.getaddrinfo(socket.gethostname(), None, flags=socket.AI_CANONNAME)[0][3].partition(".")
    if not name.endswith(f"-{rank}"):
        raise UsageError(f"the pod with the index {rank} should be named JOB-{rank}, but is {name!r}. Set no hostname.")
    return Ranks(rank, [f"{name.removesuffix(str(rank))}{index}{dot}{domain}" for index in range(pods)], _PORT)


def _rank(environ: Mapping[str, str], name: str, count: int) -> int:
    if not (text := environ.get(name, "").strip()).isdecimal() or int(text) >= count:
        raise UsageError(f"{name} should be a rank from 0 to {count - 1}, but is {environ.get(name)!r}")
    return int(text)
