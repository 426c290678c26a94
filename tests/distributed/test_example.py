"""The example as a job of its own, in which a rank is killed."""

import re
import subprocess
from pathlib import Path

from loopback import start_ranks
from pair import PATIENCE

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_distributed.py"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def test_a_killed_rank_ends_the_other_and_one_process_resumes(tmp_path):
    checkpoint = tmp_path / "checkpoint"
    first, second = ranks = start_ranks(2, [EXAMPLE, checkpoint, 10**6], **PIPES)
    try:
        assert any(line.startswith("epoch 8:") for line in first.stdout)
        second.kill()
        output, _ = first.communicate(timeout=PATIENCE)
        assert first.returncode == 1 and "RuntimeError" in output
        ranks += start_ranks(1, [EXAMPLE, checkpoint, 10**6], **PIPES)
        line = next(line for line in ranks[-1].stdout if line.startswith("epoch"))
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
            rank.stdout.close()
    epoch, _, accuracy = map(float, re.findall(r"[\d.]+", line))
    assert epoch > 8 and accuracy > 0.8
