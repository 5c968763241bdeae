"""Progress: a live line on a terminal, and plain lines in a log."""

import time

from tests.terminal import Terminal
from xsagpt.system.console import progress, waiting


def test_a_wait_shows_its_name_and_a_running_clock_and_is_then_erased():
    with Terminal() as terminal, waiting("thinking"):
        terminal.wait_for(r"thinking 00:00.*thinking (?!00:00)\d\d:\d\d")  # with no help from us
    assert terminal.shown.rstrip("\r").rpartition("\r")[2].isspace()


def test_counted_work_shows_the_time_left():
    with Terminal() as terminal:
        for item in progress(range(3), "reading"):
            if item == 0:
                time.sleep(0.11)  # a bar counts at most ten times a second
            if item == 1:
                terminal.wait_for(r"reading:  33%.*1/3 in \d\d:\d\d, \d\d:\d\d left")
    assert item == 2


def test_only_the_first_process_draws(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with Terminal() as terminal, waiting("thinking"):
        assert list(progress(range(3), "reading")) == [0, 1, 2]
    assert terminal.shown == ""


def test_a_log_gets_a_plain_line_each_half_minute(monkeypatch, capsys):
    clock = [1000.0]
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    with waiting("thinking"):
        for _ in progress(range(1), "outer"):
            for _ in progress(range(7), "reading"):
                clock[0] += 10
    assert capsys.readouterr().err == (
        "reading: 3/7 in 00:30, 00:40 left\n"
        "reading: 6/7 in 01:00, 00:10 left\n"
        "outer: 1/1 in 01:10, 00:00 left\n"
    )
