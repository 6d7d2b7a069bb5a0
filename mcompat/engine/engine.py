"""Apply the plan to modules as they are imported, and report on it."""

from __future__ import annotations

import logging
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType

from mcompat.engine.hook import Finder
from mcompat.engine.journal import redirect_copies
from mcompat.engine.ledger import Ledger, Step
from mcompat.engine.modules import restore_suppliers
from mcompat.engine.patch import Action, Patch
from mcompat.engine.plan import Decision, Lookup, decide
from mcompat.engine.selection import Selection
from mcompat.engine.status import PatchStatus, status_of
from mcompat.errors import MCompatWarning, PatchError
from mcompat.versions.locate import Installed, find_spec, import_name, installed
from mcompat.versions.ranges import Fit, untested

logger = logging.getLogger("mcompat")


def _finished(name: str) -> ModuleType | None:
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


class Engine:
    def __init__(self, patches: Sequence[Patch], lookup: Lookup = installed) -> None:
        self.patches = patches
        self.selection = Selection()
        self.ledger = Ledger()
        self._lookup = lookup
        self._found: dict[str, Installed | None] = {}
        self._decisions: dict[str, Decision] = {}
        self._failures: dict[str, str] = {}
        self._unconfirmed: dict[str, str] = {}
        self._warned: set[str] = set()
        self._half_built: set[str] = set()
        self._actions: dict[str, list[tuple[Patch, Action]]] = defaultdict(list)
        for patch in patches:
            for action in patch.actions:
                self._actions[action.module].append((patch, action))
        self._packages = {import_name(package): package for patch in patches for package in patch.when}
        self.finder = Finder({*self._actions, *self._packages}, self._importing, self._recover, self._settle)

    def apply(self, selection: Selection) -> None:
        self.selection = selection
        self._forget_decisions()
        self._failures.clear()
        self._unconfirmed.clear()
        self.finder.install()
        restore_suppliers()
        stuck = self.ledger.undo(lambda step: selection.why_off(step.patch) is not None)
        for step in self.ledger.current():
            if not (step.applied or step.action.around) or step.displaced():
                self.ledger.release(step)
        self._catch_up()
        self._report_stuck(stuck)

    def revert(self) -> None:
        self.finder.uninstall()
        self.selection = Selection()
        self._forget_decisions()
        self._failures.clear()
        self._unconfirmed.clear()
        self._report_stuck(self.ledger.undo(lambda step: True))

    def status(self) -> list[PatchStatus]:
        self._forget_decisions()
        if self.finder.installed:
            self._recover()
        steps: dict[str, list[Step]] = defaultdict(list)
        for step in self.ledger.current():
            steps[step.patch.id].append(step)
        return [self._status(patch, steps[patch.id]) for patch in self.patches]

    def _status(self, patch: Patch, steps: list[Step]) -> PatchStatus:
        if patch.id in self._failures:
            return status_of(patch, "failed", self._failures[patch.id])
        if patch.id in self._unconfirmed:
            return status_of(patch, "skipped", self._unconfirmed[patch.id])
        applied = [step for step in steps if step.applied]
        late = any(step.late for step in applied)
        for step in applied:
            if edit := step.displaced():
                reason = f"other code replaced {edit.name} of {step.action.target}; mcompat.apply() puts the patch back"
                return status_of(patch, "replaced", reason, late)
        if applied:
            reason = "patched " + ", ".join(dict.fromkeys(step.action.target for step in applied))
            return status_of(patch, "applied", reason + (" after its import" if late else ""), late)
        decision = self._decide(patch)
        waiting = [action for action in decision.actions if all(step.action is not action for step in steps)]
        if steps and not waiting:
            return status_of(patch, "not-needed", f"the probe found nothing to fix in {steps[0].action.target}")
        return decision.status

    def _forget_decisions(self) -> None:
        self._found, self._decisions = {}, {}

    def _installed(self, package: str) -> Installed | None:
        found = self._found
        if package not in found:
            found[package] = self._lookup(package)
        return found[package]

    def _decide(self, patch: Patch) -> Decision:
        decisions = self._decisions
        if patch.id not in decisions:
            decisions[patch.id] = decide(patch, self.selection, self._installed)
        return decisions[patch.id]

    @contextmanager
    def _importing(self, module: ModuleType) -> Iterator[None]:
        name = module.__name__
        if name in self._packages:
            # sys.path may have changed since the last look; from here on the package is fixed.
            self._forget_decisions()
            self._catch_up(importing=name)
            self._warn_if_untested(self._packages[name])
        self._prepare_for_execution(module)
        actions = self._actions.get(name, ())
        with ExitStack() as contexts:
            for patch, action in actions:
                if action.around and self._try(patch, action, module, late=False):
                    contexts.enter_context(action.around())
            yield
        for patch, action in actions:
            if not action.around:
                self._try(patch, action, module, late=False)
        self._settle()

    def _settle(self) -> bool:
        """Patch the modules whose import was under way when the hook came."""
        if finished := any(map(_finished, tuple(self._half_built))):
            self._catch_up()
        return finished

    def _recover(self) -> None:
        """Put the hook back at the head, and patch what was imported past it."""
        self.finder.install()
        restore_suppliers()
        expected = self._half_built
        missed = {step.action.module for step in self._catch_up()} - expected
        if missed:
            self.report_lost_hook(min(missed))

    def report_lost_hook(self, module: str) -> None:
        self._warn_once(
            f"another tool removed mcompat's import hook or went ahead of it, so {module} was imported unpatched."
            " It is patched now, but objects that were built meanwhile are not."
        )

    def _prepare_for_execution(self, module: ModuleType) -> None:
        """Before a reload or a retried import, let every action on the module run again."""
        for step in reversed(list(self.ledger.current())):
            if step.action.module == module.__name__:
                self.ledger.release(step)
                # A reload keeps the module's dictionary; classes from the last run stay patched for their instances.
                for edit in reversed(step.journal.edits):
                    if edit.owner is module:
                        edit.undo()
        for patch, _ in self._actions.get(module.__name__, ()):
            if self.selection.must_succeed(patch.id):
                self._failures.pop(patch.id, None)

    def _catch_up(self, importing: str | None = None) -> list[Step]:
        """Patch the modules that were imported before we could hook them."""
        steps: list[Step] = []
        self._half_built = {name for name in self._actions if name in sys.modules and not _finished(name)}
        try:
            for patch in self.patches:
                for action in patch.actions:
                    if action.around or action.module == importing or not (module := _finished(action.module)):
                        continue
                    if step := self._try(patch, action, module, late=True):
                        steps.append(step)
        finally:
            live = set(self.ledger.current())
            edits = [edit for step in steps if step in live for edit in step.journal.edits]
            redirect_copies((edit.old, edit.new) for edit in edits if edit.has_copies)
        for name, package in self._packages.items():
            if name in sys.modules:
                self._warn_if_untested(package)
        return steps

    def _try(self, patch: Patch, action: Action, module: ModuleType, late: bool) -> Step | None:
        """Returns the step if the action was applied by this call."""
        fit = self._decide(patch).actions.get(action)
        if fit is None or patch.id in self._failures or patch.id in self._unconfirmed:
            return None
        step = self.ledger.claim(patch, action, late)
        if step is None:
            return None
        try:
            needed = self._is_needed(patch, action, module, fit)
            if needed is None and fit is Fit.UNTESTED:
                self._give_up(patch, action)
            if not needed:
                logger.debug("%s: %s needs no change", patch.id, action.target)
                return None
            action.install(module, step.journal)
        except Exception as error:
            step.journal.undo()
            self._fail(patch, action, error)
            return None
        # Only a module-level function has copies that the sweep can miss.
        step.late = late and any(edit.has_copies for edit in step.journal.edits)
        self.ledger.record(step)
        logger.debug("%s: patched %s", patch.id, action.target)
        return step

    def _is_needed(self, patch: Patch, action: Action, module: ModuleType, fit: Fit) -> bool | None:
        """None if the version leaves a doubt and the code is not recognised."""
        if fit is Fit.YES:
            return action.needed is None or bool(action.needed(module))
        # A module that has moved is never imported, so the action on it would never be missed.
        in_range = [other for other, its in self._decide(patch).actions.items() if its is Fit.UNTESTED]
        if any(not other.around and find_spec(other.module) is None for other in in_range):
            return None
        try:
            if action.needed is not None and not action.needed(module):
                return False
            return True if action.confirm is None or action.confirm(module) else None
        except AttributeError:  # the target is not there
            return None

    def _withdraw(self, patch: Patch) -> None:
        self.ledger.undo(lambda step: step.patch is patch)
        self._catch_up()  # other patches that were stacked on this one came off with it

    def _give_up(self, patch: Patch, action: Action) -> None:
        reason = f"on this untested release, the code around {action.target} is not what the patch was written for"
        self._unconfirmed[patch.id] = reason
        self._withdraw(patch)
        if self.selection.asked_by_name(patch.id):
            self._warn_once(f"mcompat patch {patch.id!r} was not applied: {reason}")

    def _fail(self, patch: Patch, action: Action, error: Exception) -> None:
        self._failures[patch.id] = f"{action.target}: {type(error).__name__}: {error}"
        logger.debug("%s failed", patch.id, exc_info=error)
        self._withdraw(patch)
        message = f"mcompat patch {patch.id!r} failed and was not applied: {self._failures[patch.id]}"
        if self.selection.must_succeed(patch.id):
            raise PatchError(message) from error
        self._warn_once(message)

    def _warn_if_untested(self, package: str) -> None:
        found = self._installed(package)
        doubt = found and untested(package, found.version)
        if doubt and any(package in p.when and not self.selection.why_off(p) for p in self.patches):
            self._warn_once(f"{doubt}; mcompat applies only the patches that a probe confirms")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, MCompatWarning, stacklevel=2)

    @staticmethod
    def _report_stuck(stuck: list[Step]) -> None:
        if stuck:
            named = ", ".join(f"{step.patch.id} ({step.action.target})" for step in stuck)
            raise PatchError(f"cannot undo {named}: other code has wrapped the patch. Remove that wrapper first.")
