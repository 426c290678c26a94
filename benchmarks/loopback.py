"""Starts the ranks of a job on this machine, with the variables that Paddle's launcher sets.

The launcher gives out the machine's own address. These ranks meet on 127.0.0.1.
"""

import contextlib
import os
import socket
import subprocess
import sys


def start_ranks(count, arguments, **options):
    """Runs Python with the arguments once for each rank. The options are those of `Popen`."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count + 1)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        master, *endpoints = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
    shared = {
        **os.environ,
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": master.split(":")[1],
        "PADDLE_MASTER": master,
        "PADDLE_TRAINERS_NUM": str(count),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }
    return [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={**shared, "PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint},
            **options,
        )
        for rank, endpoint in enumerate(endpoints)
    ]
