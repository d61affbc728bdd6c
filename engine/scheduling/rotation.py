"""Gives the step loop its next action from any of the server's models, taking those that have work in rotation."""

from collections.abc import Sequence

from engine.scheduling.job import Action, Step
from engine.scheduling.lifecycle import Lifecycle
from engine.scheduling.neighbours import Neighbours, ScheduledModel
from engine.scheduling.recovery import after_device_lost_elsewhere


class Rotation:
    """Joins the schedulers of all the models, so that one action runs at a time. A lone model is left as it is."""

    def __init__(self, models: Sequence[ScheduledModel]) -> None:
        self._models, self._last = models, -1
        self._by_last_use = list(reversed(models))
        self.moves = models[0].scheduler.moves
        for model in models if len(models) > 1 else ():
            model.scheduler.join(Neighbours(model, self._by_last_use), models[0].scheduler)

    @property
    def is_running(self) -> bool:
        return any(model.scheduler.running for model in self._models)

    @property
    def is_waiting(self) -> bool:
        return any(model.scheduler.waiting for model in self._models)

    @property
    def wait_s(self) -> float | None:
        """How long the loop may wait for a move to end before it must plan again. None means any time."""
        waits = (model.scheduler.moves.wait_s for model in self._models)
        return min((each for each in waits if each is not None), default=None)

    def plan(self) -> tuple[int, Action] | None:
        """Return the index of the next model that has an action, and that action, leased. None if none has one now."""
        count = len(self._models)
        if count == 1:
            return (0, action) if (action := self._models[0].scheduler.plan()) else None
        seen = None
        # What one model does, such as preempting a job or noticing that a move is over, may let an earlier one go on.
        while seen != (seen := ([model.scheduler.waiting.changes for model in self._models], [*self.moves.in_flight])):
            for index in ((self._last + offset) % count for offset in range(1, count + 1)):
                if action := self._plan_for(self._models[index]):
                    self._last = index
                    return index, action
        return None

    def hold_others(self, index: int, action: Action) -> list[Lifecycle]:
        """Keep the other models from releasing memory while one model's action runs, since that touches the devices.

        Return what must be given to `release_others` afterwards.
        """
        others = (model.scheduler.lifecycle for model in self._models if model is not self._models[index])
        held = [lifecycle for lifecycle in others if lifecycle.running]
        for lifecycle in held:
            lifecycle.in_flight = action
        return held

    def release_others(self, held: Sequence[Lifecycle], *, is_device_lost: bool = False) -> None:
        """Release the others' jobs that left during an action. If it lost a device, first fail those that began."""
        for lifecycle in held:
            if is_device_lost:
                after_device_lost_elsewhere(lifecycle)
            lifecycle.in_flight = None
            lifecycle.repark()

    def _plan_for(self, model: ScheduledModel) -> Action | None:
        scheduler = model.scheduler
        if scheduler.running or scheduler.waiting:
            assert scheduler.neighbours is not None
            scheduler.neighbours.refresh()
        elif not model.cache.disk and not self.moves.in_flight:
            return None
        if isinstance(action := scheduler.plan(), Step):
            self._by_last_use.remove(model)
            self._by_last_use.append(model)
        return action
