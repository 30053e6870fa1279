"""An extension of vLLM's worker. Each of the probe's hooks does its work and then raises, and the probe stays on."""

from oomwatch_probe.reporter import Reporter

_safely, _turn_off, _raised, _reporters = Reporter.safely, Reporter._turn_off, set(), set()


def _safely_but_raising(reporter, action, *arguments):
    def raising():
        action(*arguments)
        _raised.add(getattr(action, "func", action).__name__)
        raise ValueError

    _reporters.add(reporter)
    _safely(reporter, raising)


Reporter.safely, Reporter._turn_off = _safely_but_raising, lambda *_: None


class Extension:
    def hooks_that_raised(self):
        return sorted(_raised)

    def dropped_steps(self):
        return sum(reporter._dropped for reporter in _reporters)

    def let_the_probe_turn_off(self):
        Reporter._turn_off = _turn_off
