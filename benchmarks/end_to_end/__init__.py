"""What a user of vLLM sees on one GPU: its stock MoE backends beside `--moe-backend ep_comm`."""
