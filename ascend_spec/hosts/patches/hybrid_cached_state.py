"""Ends a hybrid model's prefill chunk at the next block's start, if it began inside a block.

With a drafter, the host lets a chunk end anywhere in a prompt's last blocks. The next chunk leaves
that state behind in its block, and the prefix cache then serves it as that of the block's end.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from ascend_spec.hosts.patching import Stock, Wrapper, override


class FinishesItsBlock(Wrapper):
    HOST = Scheduler

    @override
    def _mamba_block_aligned_split(
        self, stock: Stock, request: Request, *args: Any, **kwargs: Any
    ) -> int:
        num_new_tokens: int = stock(request, *args, **kwargs)
        start = request.num_computed_tokens
        rest_of_block = -start % self.host.cache_config.block_size
        if rest_of_block and start + rest_of_block < request.num_tokens:
            return min(num_new_tokens, rest_of_block)
        return num_new_tokens
