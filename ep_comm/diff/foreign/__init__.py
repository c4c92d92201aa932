"""Recording the calls of other libraries. None of them is imported here: they are known by their interfaces."""
