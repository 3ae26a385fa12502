"""`make gpu-check`, with steps that need no GPU."""

from tests.gpu.check import STEPS, Step, check


def python(code, seconds=60, needs=(), under=()):
    return Step(seconds, needs, ("-c", code), under)


def test_each_step_is_reported_whatever_the_others_do(tmp_path):
    steps = {
        "fails": python("raise SystemExit('the cause')"),
        "hangs": python("import time; time.sleep(600)", seconds=0.2),
        "lacks": python("", needs=("numpy", "no_such_module"), under=("no-such-program",)),
        "passes": python("print('the figures')"),
    }
    report = tmp_path / "new" / "report.md"
    assert not check(steps, report)
    text = report.read_text()
    for part in "fails | failed", "the cause", "hangs | out of time", "the figures":
        assert part in text
    assert "lacks | not run: needs no_such_module, no-such-program" in text
    assert check({"passes": steps["passes"]}, report)


def test_without_a_card_nothing_passes_on_the_emulator_in_its_place(tmp_path):
    steps = {"machine": python("raise SystemExit(1)"), "tests": python("")}
    report = tmp_path / "report.md"
    assert not check(steps, report)
    assert "tests | not run: see machine" in report.read_text()


def test_the_limits_add_up_to_ten_minutes():
    assert sum(step.seconds for step in STEPS.values()) <= 600
