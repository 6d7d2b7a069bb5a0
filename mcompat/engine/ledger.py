"""The steps taken so far, in order, and the rules for taking one back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from mcompat.engine.journal import Edit, Journal, Standing, redirect_copies
from mcompat.engine.patch import Action, Patch


@dataclass(eq=False)
class Step:
    """One action, tried on one execution of its module."""

    patch: Patch
    action: Action
    late: bool
    journal: Journal = field(default_factory=Journal)
    applied: bool = False

    def displaced(self) -> Edit | None:
        """An edit of this step that callers no longer get the benefit of."""
        return next((e for e in self.journal.edits if e.standing() in (Standing.GONE, Standing.HIDDEN)), None)


def _slots(step: Step) -> set[tuple[int, str]]:
    return {(id(edit.owner), edit.name) for edit in step.journal.edits}


class Ledger:
    def __init__(self) -> None:
        self._current: dict[tuple[str, Action], Step] = {}
        self._history: list[Step] = []  # also holds steps that a reload or another patcher superseded

    def claim(self, patch: Patch, action: Action, late: bool) -> Step | None:
        """A new step, or None if the action was already tried. Atomic, so no lock is held across an import."""
        step = Step(patch, action, late)
        return step if self._current.setdefault((patch.id, action), step) is step else None

    def record(self, step: Step) -> None:
        step.applied = True
        self._history.append(step)

    def release(self, step: Step) -> None:
        """Let the step's action be tried again."""
        if self._current.get((step.patch.id, step.action)) is step:
            del self._current[step.patch.id, step.action]

    def current(self) -> Iterator[Step]:
        return iter(list(self._current.values()))

    def undo(self, unwanted: Callable[[Step], bool]) -> list[Step]:
        """Undo the unwanted steps and our own steps stacked on them. Returns those that another tool has wrapped."""
        doomed: list[Step] = []
        slots: set[tuple[int, str]] = set()
        for step in self._history:
            if unwanted(step) or slots & _slots(step):
                doomed.append(step)
                slots |= _slots(step)
        stuck: list[Step] = []
        copies: list[Edit] = []
        for step in reversed(doomed):
            outermost = {(id(edit.owner), edit.name): edit for edit in step.journal.edits}.values()
            if any(edit.standing() in (Standing.WRAPPED, Standing.HIDDEN) for edit in outermost):
                stuck.append(step)
                continue
            step.journal.undo()
            copies += [edit for edit in step.journal.edits if edit.has_copies]
            self._history.remove(step)
            self.release(step)
        for step in self.current():
            if unwanted(step) and not step.applied:
                self.release(step)
        redirect_copies((edit.new, edit.old) for edit in copies)
        return [step for step in stuck if unwanted(step)]
