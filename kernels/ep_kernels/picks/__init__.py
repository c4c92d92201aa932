"""Listing picks by slot, and adding up their results. The transports and the experts both do these."""
