"""What `explain` tells: costs by line, recompilations and its page. Also the progress line."""

import json
import os
import pty
import re
import select
import sys
import time
from contextvars import ContextVar
from html.parser import HTMLParser

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import oarlock
from oarlock import progress
from oarlock.api.explaining import timing
from oarlock.runtime import program

X = paddle.to_tensor([[2.0, 1.0], [1.0, 3.0]])
Y = -X


def test_each_line_is_charged_its_own_time_and_not_the_compilers(monkeypatch):
    now = [0.0]

    @oarlock.marker.force_dynamic
    def spend(seconds):
        now[0] += seconds

    def slow_simplify(graph):
        now[0] += 100
        return simplify(graph)

    def f(x):
        spend(2)
        for _ in range(3):
            x = paddle.linalg.inv(x)
            spend(2)
        x.sum().backward()

    simplify, clock = program.simplify, type("Clock", (), {"perf_counter": lambda: now[0]})
    monkeypatch.setattr(program, "simplify", slow_simplify)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(progress, "time", clock)
    # Without the real seconds of earlier compilations, every reading is a whole number.
    monkeypatch.setattr(progress, "_spent", ContextVar("seconds", default=0.0))
    report = oarlock.explain(f, paddle.to_tensor(X.numpy(), stop_gradient=False))
    first = f.__code__.co_firstlineno
    assert [(x.location.line - first, x.kind, x.count, x.share) for x in report.costs] == [
        (4, "break", 3, 0.75),
        (1, "break", 1, 0.25),
        (5, "break", 1, 0),
        (3, "host call", 3, 0),
    ]
    assert f"75%  {__file__}:{first + 4} in f\n       | spend(2)\n" in str(report)


@pytest.mark.parametrize("writes", [False, True])
def test_timing_repeats_no_effect(capsys, writes):
    def f(x, log):
        log.append(1)
        x = (x.add_ if writes else x.add)(paddle.rand([2, 2]))
        if x.sum() > 0:
            print("positive")
        return paddle.linalg.inv(x)

    def effects(call):
        paddle.seed(3)
        x, log = X.clone(), []
        call(x, log)
        return x.tolist(), log, capsys.readouterr().out, paddle.rand([]).item()

    reports = []
    assert effects(lambda *args: reports.append(oarlock.explain(f, *args))) == effects(f)
    assert {x.cause.name: x.count for x in reports[0].costs}["inverse"] == 1
    assert all(x.seconds > 0 for x in reports[0].costs)


def test_each_recompilation_of_a_function_in_use_names_what_changed():
    def f(x, mode, extra):
        x = x + 1 if x.shape[0] > 6 else x
        return x * settings["scale"] if mode == "scaled" and extra is None else x

    settings = {"scale": np.float32(1.5)}
    compiled, ones = oarlock.to_static(f, backend="paddle"), paddle.ones
    for x in ones([2, 3]), ones([4, 3]), ones([8, 3]), ones([8, 3], "float64"), ones([3, 8]).T:
        compiled(x, "scaled", None)
    settings["scale"] = np.float32(2.5)
    compiled(X, "scaled", None)
    compiled(X, "scaled", X + 1)
    compiled(X, "plain", None)
    report = oarlock.explain(compiled, X, "plain", None)
    assert [recompilation.reason for recompilation in report.recompilations] == [
        "`x` changed shape from [2, 3] to [4, 3]",
        "`x.shape[0]` changed from 4 to 8, and the graph needs x.shape[0] <= 6",
        "`x` changed dtype from float32 to float64",
        "`x` changed strides from contiguous to [1, 8]",
        "`settings['scale']` changed from 1.5 to 2.5",
        "`extra` changed from None to a Tensor",
        "`mode` changed from 'scaled' to 'plain'",
    ]
    assert "Recompilations:\n  f: `x` changed shape from [2, 3] to [4, 3]\n" in str(report)
    assert compiled.get_traced_count() == 8


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ((X,), (X, X + 1), "the length of `items` changed from 1 to 2"),
        ((X, X), (X, X + 1), "`items[1]` is no longer the same object as `items[0]`"),
        ((1, 2), (1, 3), "`items` changed from (1, 2) to (1, 3)"),
        ([X], (X,), "`items` changed from a list to a tuple"),
        ([abs], [min], "`items` changed from (abs,) to (min,)"),
        ({"a is b": 1}, {"c": 1}, "`keys of items` changed from ('a is b',) to ('c',)"),
        ([], [X], "it no longer holds that items is empty"),
    ],
)
def test_each_form_of_guard_tells_what_it_found(before, after, reason):
    compiled = oarlock.to_static(lambda x, items: [x, *items], backend="paddle")
    compiled(Y, before)
    compiled(Y, after)
    assert [
        recompilation.reason for recompilation in oarlock.explain(compiled, Y, after).recompilations
    ] == [reason]


def test_recompilation_is_held_against_the_nearest_graph_of_a_sublayer():
    net = paddle.nn.Sequential(oarlock.to_static(paddle.nn.Dropout(), backend="paddle"))
    net(X)
    net.eval()
    net(X)
    net.train()
    net(paddle.ones([5, 2]))
    assert list(map(str, oarlock.explain(net, X).recompilations)) == [
        "Sequential.0: `self.training` changed from True to False",
        "Sequential.0: `input` changed shape from [2, 2] to [5, 2]",
    ]


class Markup(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.is_data = [], set(), False
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()
        self.is_data = ("id", "data") in attributes

    def handle_data(self, text):
        if self.is_data:
            self.data, self.is_data = json.loads(text), False


def test_page_links_nested_nodes_to_their_lines_and_keeps_text_as_text(tmp_path):
    def f(x):
        while x.max() > 1:  # </script><img src=x onerror=alert(1)><!-- {{data}}
            x = F.relu(x) / 2 if x.sum() > 0 else x / 3
        x = paddle.linalg.inv(x)
        return x * float(x.numpy().sum())

    f.__name__ = "<b>f</b>"
    oarlock.explain(f, X).write_html(path := tmp_path / "f.html")
    page = Markup(path)
    assert page.tags.count("script") == 2 and not {"img", "b", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert not re.search(r"https?:|url\(|@import|innerHTML", path.read_text("utf-8"))
    assert page.data["title"].startswith("<b>f</b>: 2 graphs")
    (source,) = page.data["sources"]
    assert len(source["lines"]) == 5 and source["lines"][1][1].endswith("<!-- {{data}}")
    lines, rows = {line: text.strip() for _, text, line in source["lines"]}, page.data["rows"]
    (relu,) = [row for row in rows if "paddle.relu" in row["text"]]
    assert relu["depth"] >= 2 and lines[relu["line"]].startswith("x = F.relu(x)")
    assert [rows[i]["text"][:9] for i in relu["reads"]] == ["each trip"]
    marked = {row["kind"]: lines[row["line"]] for row in rows if row["kind"] in ("host", "break")}
    assert marked == {
        "host": "x = paddle.linalg.inv(x)",
        "break": "return x * float(x.numpy().sum())",
    }


@pytest.fixture
def terminal():
    """A pty as a stream, and a function that gives all that it has shown, once that has `text`."""
    screen, device = pty.openpty()
    shown = bytearray()

    def read(text=""):
        deadline = time.monotonic() + 60
        while select.select([screen], [], [], 0.05)[0] or text not in shown.decode():
            assert time.monotonic() < deadline
            if select.select([screen], [], [], 0)[0]:
                shown.extend(os.read(screen, 4096))
        return shown.decode()

    with open(device, "w") as stream:
        yield stream, read
    os.close(screen)


def test_long_compilation_shows_its_stage_on_a_terminal_and_erases_it(terminal, monkeypatch):
    def f(x):
        return (x * x).sum()

    def held_up(graph):
        read(f"compiling {subjects.pop(0)}: simplify")
        return simplify(graph)

    (stream, read), simplify, subjects = terminal, program.simplify, ["`f`", "a backward pass"]
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    oarlock.to_static(f)(X)
    assert read() == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(program, "simplify", held_up)
    oarlock.to_static(f)(paddle.to_tensor(X.numpy(), stop_gradient=False)).backward()
    *_, last, blank, rest = read("  \r").split("\r")
    assert not subjects and "\n" not in read()
    assert (
        last.startswith("oarlock: [") and blank.isspace() and len(blank) >= len(last) and not rest
    )


def test_long_compilation_prints_nothing_without_a_terminal(monkeypatch, capfd):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    oarlock.to_static(lambda x: x + 1)(X)
    assert capfd.readouterr() == ("", "")
