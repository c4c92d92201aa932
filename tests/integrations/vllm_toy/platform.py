from vllm.platforms.cpu import CpuPlatform


class ToyPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """vLLM's own would turn async scheduling off."""
        parallel = vllm_config.parallel_config
        worker = "tolerant.TolerantWorker" if parallel.enable_fault_tolerance else "worker.ToyWorker"
        parallel.worker_cls = f"{__package__}.{worker}"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config): ...
