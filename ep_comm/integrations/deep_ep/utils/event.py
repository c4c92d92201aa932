"""Where DeepEP 2 keeps the events."""

from ep_comm.integrations.deep_ep._events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
