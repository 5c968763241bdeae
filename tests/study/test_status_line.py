"""A sweep's bar, and its time left."""

import json
from pathlib import Path

import pytest

from tests.terminal import Terminal
from xsagpt.configurator import Settings
from xsagpt.study import status_line
from xsagpt.study.cell import Cell
from xsagpt.study.status_line import StatusLine


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(status_line, "time", clock := Clock())
    return clock


def cell(name, **settings):
    Path(name).mkdir()
    return Cell({}, {}, Settings(out_dir=name, max_iters=100, **settings))


def reach(cell, step):
    (cell.folder / "metrics.jsonl").write_text(json.dumps({"iter": step, "loss": 3.0}) + "\n")


def test_the_time_left_covers_waiting_cells_by_their_size_and_leaves_out_starting_up(clock):
    small, resumed = cell("small", n_layer=1), cell("resumed", n_layer=6)
    reach(resumed, 50)
    with Terminal() as terminal, StatusLine([small, resumed]) as line:
        clock.now = 20
        line.show([small])
        clock.now = 60  # a second for each step of one layer, of which 60 + 6 x 50 are left
        reach(small, 40)
        line.show([small])
    assert " 10%|" in terminal.shown
    assert "[0/2 in 01:00, 06:00 left] step 40/100" in terminal.shown


def test_a_cell_that_fails_is_not_taken_for_fast_work(clock, capsys):
    fails, other = cell("fails"), cell("other")
    with StatusLine([fails, other]) as line:
        clock.now = 100
        reach(fails, 25)
        line.ended(fails, "diverged")
    assert capsys.readouterr().out == "[1/2 in 01:40, 06:40 left] fails: diverged\n"
