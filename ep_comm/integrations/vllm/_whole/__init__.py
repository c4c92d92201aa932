"""`--moe-backend ep_comm`: our `MoE` as vLLM's whole routed layer. vLLM keeps the router and the shared experts."""
