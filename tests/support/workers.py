import itertools
import os
import signal
import time
from pathlib import Path

import torch
from vllm_ascend.worker.worker import NPUWorker

from ascend_spec.emulator import graph_limit
from tests.support import probes
from tests.support.host import IS_V1


class OwnWorker(NPUWorker):
    """Stands where the host puts its 310P and Xlite workers, or a user their own."""

    def init_device(self):
        super().init_device()
        self.own_init_ran = True


class CrampedWorker(NPUWorker):
    """Its device has room for few graphs on one rank alone."""

    def init_device(self):
        super().init_device()
        if self.rank == 1:
            os.environ[graph_limit.LIMIT] = os.environ["ROOM_ON_RANK_1"]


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
    """Prints each step's graph mode, and the number of drafts that it verifies."""

    def init_device(self):
        super().init_device()
        runner, busy = self.model_runner, []
        prepare = "_prepare_inputs" if IS_V1 else "add_requests"
        probes.before(runner, prepare, lambda *args: busy.append(True))

        def show(mode, rows_per_req):
            print(f"STEP {'busy' if busy else 'idle'} {mode.name} {rows_per_req - 1}", flush=True)
            busy.clear()

        if IS_V1:
            determine = runner._determine_batch_execution_and_padding

            def logged(*args, **kwargs):
                mode, *others = determine(*args, **kwargs)
                eager_rows = kwargs["max_num_scheduled_tokens"]
                show(mode, runner.uniform_decode_query_len if mode.value else min(eager_rows, 9))
                return mode, *others

            runner._determine_batch_execution_and_padding = logged
        else:
            from vllm.v1.worker.gpu import model_runner

            dispatch = model_runner.dispatch_cg_and_sync_dp

            def logged(manager, num_reqs, num_tokens, rows_per_req, *args, **kwargs):
                batch, sync = dispatch(manager, num_reqs, num_tokens, rows_per_req, *args, **kwargs)
                show(batch.cg_mode, batch.uniform_token_count or rows_per_req or 10)
                return batch, sync

            model_runner.dispatch_cg_and_sync_dp = logged
            probes.before(runner, "_dummy_run", lambda *args, **kwargs: busy.clear())


class DrawLoggingWorker(NPUWorker):
    """Prints, for each step of the drafter, whether its graphs have the draw."""

    def init_device(self):
        super().init_device()
        from ascend_spec.hosts.worker.second_graphs import ARGMAX, SecondGraphs

        graphs, use, replay = [], SecondGraphs.use, torch.npu.NPUGraph.replay

        def noting(self, *names):
            use(self, *names)
            graphs[:] = [self]

        def logged(graph):
            replay(graph)
            print(f"REPLAY {'argmax' if ARGMAX in graphs[0]._in_use else 'draw'}", flush=True)

        SecondGraphs.use, torch.npu.NPUGraph.replay = noting, logged


class Mc2Worker(StepLoggingWorker):
    """Uses MC2, as the host does from 16 ranks. Decode ranks then skip their all-reduce."""

    def __init__(self, *args, **kwargs):
        from vllm_ascend import ascend_forward_context as context

        def select(num_tokens, config, capacity, *args):
            fits = num_tokens is None or num_tokens <= capacity
            return context.MoECommType.MC2 if fits else context.MoECommType.ALLGATHER

        context._select_a2_moe_comm_method = select
        selectors = getattr(context, "_MOE_COMM_SELECTORS", {})
        selectors.update(dict.fromkeys(selectors, select))
        super().__init__(*args, **kwargs)


class PlantedWorker(NPUWorker):
    """Gives the plugin's verifier the fault that the file in $PLANTED names at the time."""

    def initialize_from_config(self, *args, **kwargs):
        super().initialize_from_config(*args, **kwargs)
        if not hasattr(self, "spec_state"):
            return
        backend, steps = self.spec_state.verifier.backend, itertools.count()
        verify = backend.verify

        def faulty(logits, *args, **kwargs):
            fault, step = Path(os.environ["PLANTED"]).read_text(), next(steps)
            if fault == "dies" and step > 30:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.04 * (fault == "slow"))
            if fault == "wrong token" and step % 4 == 0 and args[2].hints.all_greedy:
                logits = logits.index_fill(1, torch.tensor([ord("z")]), 99)
            return verify(logits * (1.5 if fault == "biased" else 1), *args, **kwargs)

        backend.verify = faulty
