"""Sets up a forked child that is to run what may go wrong."""

import os
import resource
import signal
import warnings
from pathlib import Path


def memory(name):
    """The bytes that the system counts for this process under a name such as VmSize."""
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) * 1024


def confine(most_added_bytes):
    """From here on the process is quiet, dies at once of a fault, and cannot fill the machine."""
    warnings.simplefilter("ignore")
    for stream in (1, 2):  # Paddle is loud about what it refuses.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    for name in ("SEGV", "ABRT", "FPE", "BUS", "ILL", "TERM"):
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + most_added_bytes,) * 2)
