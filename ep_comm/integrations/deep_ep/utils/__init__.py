"""`deep_ep.utils`, from which Megatron and others import the events."""

from ep_comm.integrations.deep_ep._events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
