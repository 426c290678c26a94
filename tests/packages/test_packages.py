"""The engines of Paddle's model packages under `oarlock run`. The scripts compare with eager."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("scripts")
YOLO = "yolov3_darknet53_270e_coco"
DETECTION = "im_shape,image,scale_factor"
GENERATION = "input_ids,attention_mask,position_ids,max_new_tokens,top_k"
# The package, the command, and what it prints. A model that changes its own state in its first
# calls, or is given a second size, has more than one graph.
CASES = [
    (
        "paddleclas",
        ["classification.py"],
        ["PP-LCNet trains, graphs=2 breaks=0", "PP-LCNet exports, inputs=input"],
    ),
    (
        "ppdet",
        ["detection.py", SCRIPTS / f"{YOLO}.yml", "train", "export"],
        [f"{YOLO} trains, graphs=2 breaks=0", f"{YOLO} exports, inputs={DETECTION}"],
    ),
    (
        "ppdet",
        ["detection.py", SCRIPTS / "ppyoloe.yml", "export"],
        ["ppyoloe exports, inputs=image,scale_factor"],
    ),
    (
        "ppdet",
        ["detection.py", SCRIPTS / "ssd.yml", "export"],
        [f"ssd exports, inputs={DETECTION}"],
    ),
    (
        "paddleseg",
        ["segmentation.py"],
        ["FastSCNN trains, graphs=1 breaks=0", "FastSCNN exports, inputs=x"],
    ),
    (
        "paddlenlp",
        ["language.py"],
        [
            "ERNIE trains, graphs=3 breaks=0",
            "ERNIE exports, inputs=input_ids",
            f"GPT exports, inputs={GENERATION}",
            f"Llama exports, inputs={GENERATION}",
        ],
    ),
    ("paddlex", ["suite.py"], ["the tool has oarlock"]),
    ("ppsci", ["science.py"], ["Laplace trains, graphs=2 breaks=0", "Laplace exports, inputs=x,y"]),
]
OFFLINE = {"HF_HUB_OFFLINE": "1", "PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True"}


@pytest.mark.parametrize(("package", "command", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_package_runs_with_no_edit(package, command, expected, tmp_path):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    script, *arguments = command
    done = subprocess.run(
        [sys.executable, "-m", "oarlock", "run", SCRIPTS / script, *arguments],
        cwd=tmp_path,
        env={**os.environ, **OFFLINE, "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    lines = [x for x in done.stdout.splitlines() if x.startswith("checked: ")]
    assert [line.removeprefix("checked: ") for line in lines] == expected
