"""Serves a bundle over HTTP: `app.py` takes requests, `worker.py` answers them, and `reloading.py` swaps the bundle.

Importing this needs none of the `serve` extra.
"""

import ipaddress
import os
import socket
from pathlib import Path
from typing import Any

from czsl_core.errors import CzslError, require
from czsl_core.log import log
from czsl_core.types import StrPath
from czsl_runtime.server.reloading import Reloader, Settings
from czsl_runtime.server.worker import Worker

TOKEN_VARIABLE = "CZSL_TOKEN"
_SHUTDOWN_SECONDS = 10


def serve(bundle: StrPath, host: str = "127.0.0.1", port: int = 8000, **options: Any) -> None:
    """Answer HTTP requests until the process is interrupted, and take up the bundle whenever it is replaced.

    Args:
        bundle: The bundle's folder.
        host: The address to listen on. Any but loopback needs a token in the variable CZSL_TOKEN.
        port: The port, or 0 for any free one.
        options: `backend`, `engine`, `bit_depth` and `decide`, as for `Predictor`. `top_k`, `batch_size`,
            `min_confidence`, `roi` and `find`, as in its `scan_frames`. `collect`, a folder to save unsure images
            to, and `collect_mb`, the most that it may hold.

    Raises:
        CzslError: The bundle or an argument cannot be used, or the address cannot be listened on.
    """
    for module in ("starlette", "python_multipart", "prometheus_client"):
        require(module, "serve")
    uvicorn: Any = require("uvicorn", "serve")
    from czsl_runtime.server.app import create_app

    settings = Settings(**options)
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    reloader = Reloader(Path(bundle), settings)
    with _listen(host, port, token) as listener, Worker(reloader.open(), settings) as worker:
        app = create_app(worker, reloader, token)
        config = uvicorn.Config(app, lifespan="off", log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
        address = f"[{host}]" if ":" in host else host
        log.info("Serving %s on http://%s:%d", worker.model.predictor.model, address, listener.getsockname()[1])
        with reloader.watching(worker.swap):
            uvicorn.Server(config).run([listener])


def _listen(host: str, port: int, token: str | None) -> socket.socket:
    """Claim the port before the bundle is loaded, which on a GPU may take minutes."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise CzslError(f"Other machines can reach {host}. Set {TOKEN_VARIABLE} to a secret that they must send.")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise CzslError(f"{host}:{port} cannot be listened on ({error}). Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer's body waits for an acknowledgement
    return listener
