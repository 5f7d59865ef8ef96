import os

from vllm_ascend.worker.worker import NPUWorker


class OwnWorker(NPUWorker):
    """Stands where the host puts its 310P and Xlite workers, or a user their own."""

    def init_device(self):
        super().init_device()
        self.own_init_ran = True


class GreedyWorker(NPUWorker):
    """A fault that the soak must catch."""

    def execute_model(self, scheduler_output, *args, **kwargs):
        for request in scheduler_output.scheduled_new_reqs:
            request.sampling_params.temperature = 0.0
        return super().execute_model(scheduler_output, *args, **kwargs)


LEAKED = []


class LeakingWorker(NPUWorker):
    """Another: 5 KB for each request."""

    def execute_model(self, scheduler_output, *args, **kwargs):
        LEAKED.extend(os.urandom(5000) for _ in scheduler_output.finished_req_ids)
        return super().execute_model(scheduler_output, *args, **kwargs)
