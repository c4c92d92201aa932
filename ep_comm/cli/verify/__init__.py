"""The parts of `ep-comm verify`: the layer and its tokens, the checks, the run, and the report."""
