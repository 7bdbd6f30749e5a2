"""What a scenario promises, and whether its figures keep the promise."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    text: str
    needs: tuple  # the contenders whose figures `value` takes
    value: Callable
    limit: float
    at_least: bool = False

    def judge(self, figures):
        if not all(name in figures for name in self.needs):
            return {"text": self.text, "value": None, "met": False}
        value = self.value(*(figures[name] for name in self.needs))
        met = value >= self.limit if self.at_least else value <= self.limit
        return {"text": self.text, "value": value, "met": met}


def _time_ratio(first, second):
    return first["seconds"] / second["seconds"]


def within(limit, baseline="cp", who="unshard"):
    text = f"{who}: at most {limit:g}x the time of {baseline}"
    return Target(text, (who, baseline), _time_ratio, limit)


def faster(limit, peer, who="unshard"):
    text = f"{who}: at least {limit:g}x as fast as {peer}"
    return Target(text, (peer, who), _time_ratio, limit, at_least=True)


def seconds(limit, who="unshard"):
    return Target(f"{who}: at most {limit:g} s", (who,), lambda own: own["seconds"], limit)


def megabytes(limit, who="unshard"):
    return Target(f"{who}: at most {limit:g} MB", (who,), lambda own: own["peak_mb"], limit)


def counted(limit, what, who="unshard"):
    text = f"{who}: at most {limit:g} {what}"
    return Target(text, (who,), lambda own: own["counts"][what], limit)
