from vllm.platforms.cpu import CpuPlatform


class ToyPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """vLLM's own would turn async scheduling off."""
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.ToyWorker"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config): ...
