"""Real `vllm serve` on one GPU, with and without ep_comm: `python -m tests.integrations.vllm_server`."""
