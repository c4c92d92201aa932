"""Adapters for the frameworks that host MoE models. Each imports its framework only when it is used."""
