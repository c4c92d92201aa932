from vllm.platforms.cpu import CpuPlatform


class InterpretedPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.InterpretedWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def verify_quantization(cls, quant): ...

    @classmethod
    def supports_eplb(cls):
        return True
