from vllm_ascend.worker.worker import NPUWorker


class OwnWorker(NPUWorker):
    """Stands where the host puts its 310P and Xlite workers, or a user their own."""

    def init_device(self):
        super().init_device()
        self.own_init_ran = True
