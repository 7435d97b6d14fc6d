"""The timeline stays small, and keeps what a reader looks for."""

from types import SimpleNamespace

from gradaudit.watching.timeline import TimelineLog


def test_a_long_run_keeps_its_spike_and_its_nan():
    log, odd = TimelineLog(), {12_345: 70.0, 40_001: float("nan")}
    for step in range(50_000):
        log.add_step(SimpleNamespace(step=step, loss=odd.get(step, 1 / (1 + step))))
        log.add_audit(step)
    timeline = log.as_timeline()
    assert 128 <= len(timeline.losses) <= 256 and 128 <= len(timeline.audits) <= 512
    assert {(0, 1.0), (12_345, 70.0), (40_001, None)} <= set(timeline.losses)
    assert timeline.audits == sorted(timeline.audits) and timeline.audits[-1] > 49_000
