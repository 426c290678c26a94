"""PaddleX trains and exports by starting the tools of other packages, which its wheel lacks."""

from pathlib import Path

from paddlex.repo_apis.PaddleSeg_api.seg.runner import SegRunner

Path("repository/tools").mkdir(parents=True)
Path("repository/tools/export.py").write_text(
    "import paddle\nprint('checked: the tool has', paddle.jit.save.__module__.partition('.')[0])"
)
SegRunner("repository").export("config.yml", [], "cpu")
