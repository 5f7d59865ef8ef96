import os

from vllm_ascend.worker.worker import NPUWorker

from tests.support import probes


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


class StepLoggingWorker(NPUWorker):
    """0.23: prints each step's graph mode and the number of tokens that it drafts."""

    def init_device(self):
        super().init_device()
        runner, busy = self.model_runner, []
        probes.before(runner, "_prepare_inputs", lambda *args: busy.append(True))
        determine = runner._determine_batch_execution_and_padding

        def logged(*args, **kwargs):
            mode, *others = determine(*args, **kwargs)
            state = "busy" if busy and busy.pop() else "idle"
            print(f"STEP {state} {mode.name} {runner.drafter._draft_len}", flush=True)
            return mode, *others

        runner._determine_batch_execution_and_padding = logged


class WorkerThatMeetsNoRank(NPUWorker):
    """0.23: as on a decode node under MC2, which needs 16 ranks."""

    def init_device(self):
        super().init_device()
        from vllm_ascend import utils

        utils.should_skip_allreduce_across_dp_group = lambda *args: True
