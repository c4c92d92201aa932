"""Plants faults in a stock server, and expects `ep-comm diff` to find and name each from EP_COMM_RECORD alone."""
