"""The life of a request: its states, the events that move it, and the record of each move."""

from statemachine.machine import IllegalMove, Machine, Transition
from statemachine.table import TRANSITIONS, Event, State

__all__ = ["TRANSITIONS", "Event", "IllegalMove", "Machine", "State", "Transition"]
