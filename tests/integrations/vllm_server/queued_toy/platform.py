from tests.integrations.vllm_toy.platform import ToyPlatform


class QueuedPlatform(ToyPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.QueuedWorker"
