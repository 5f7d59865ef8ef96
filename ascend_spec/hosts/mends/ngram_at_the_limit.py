"""An ngram request that nears the context limit stops the engine.

The proposer copies each step's tokens behind those that the runner has already stored, which may
be past the end of the row. It needs to know no more than whether there are any.
"""

from typing import Any

from ascend_spec.hosts import traits
from ascend_spec.hosts.patching import Stock, only_where, override


@only_where(traits.NGRAM_OVERRUNS_THE_CONTEXT)
class NgramAtTheLimit:
    HOST = "vllm_ascend.spec_decode.ngram_proposer:AscendNgramProposer"

    @override
    def propose(
        self, stock: Stock, sampled_token_ids: list[list[int]], *args: Any, **kwargs: Any
    ) -> list[list[int]]:
        return stock([tokens[:1] for tokens in sampled_token_ids], *args, **kwargs)
