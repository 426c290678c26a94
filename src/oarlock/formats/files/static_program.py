"""Has Paddle read a program that we have read, for those who want its own objects."""

import tempfile
from pathlib import Path
from typing import Any

from oarlock.formats.files.reader_process import run_in_subprocess
from oarlock.formats.files.reading import Method, blaming
from oarlock.host import files as host


def static_program(method: Method) -> Any:
    """A `paddle.static.Program`. Without a checksum, another process tries the file first."""
    with tempfile.TemporaryDirectory() as folder, blaming(method.path):
        path = Path(folder, "program.json")
        path.write_text(method.text, "ascii")
        if method.record is None:
            run_in_subprocess(host.try_paddle_program, path, failure="Paddle cannot read it")
        return host.paddle_program(str(path))
