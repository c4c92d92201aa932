"""Real SGLang on one GPU, with and without ep_comm: `python -m tests.integrations.sglang_server`."""
