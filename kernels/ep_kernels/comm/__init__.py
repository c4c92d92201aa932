"""The peer-memory protocols. docs/protocols.md gives the whole argument; each kernel repeats its own part."""
