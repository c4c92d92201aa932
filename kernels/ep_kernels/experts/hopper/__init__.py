"""GEMMs for Hopper, in Gluon. The interpreter can't run them, so their twin is the plain Triton loop."""
