"""Starts the board's server, on loopback."""

import secrets
import socket
import sys
from importlib.util import find_spec
from pathlib import Path

from ding_like.entry.board.views import Views
from ding_like.errors import UsageError

_HOST = "127.0.0.1"


def command(folder: str, port: int) -> str:
    if not all(map(find_spec, ("plotly", "starlette", "uvicorn"))):
        raise UsageError("the board needs its extra. In ding_like's folder, run: pip install '.[board]'")
    import uvicorn

    from ding_like.entry.board.app import make_app

    if not (root := Path(folder).expanduser().resolve()).is_dir():
        raise UsageError(f"{root} is no folder. Name the one that holds your runs, or make it first.")
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise UsageError(
            f"cannot listen on port {port}: {error.strerror}. Choose another, or leave --port out."
        ) from None
    token = secrets.token_urlsafe(24)
    config = uvicorn.Config(make_app(Views(root), token), log_level="error", ws="none", timeout_graceful_shutdown=2)
    with listener:
        print(f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}", file=sys.__stdout__, flush=True)
        print(f"That page shows {root}. Ctrl-C ends it.", file=sys.stderr)
        uvicorn.Server(config).run([listener])
    return ""
