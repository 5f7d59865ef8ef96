"""0.35 keeps each request's seed and lists in tables of a fixed type and width."""

from vllm.sampling_params import SamplingParams

from ascend_spec.hosts.door import Door, refuse

# The host's module of these cannot be imported in a front end. A test holds them to it.
TABLE_WIDTHS = {"allowed_token_ids": 1024, "logit_bias": 1024, "stop_token_ids": 128}


class V2Door(Door):
    SEEDS = range(-(2**63), 2**63)

    def _check(self, params: SamplingParams, prompt_len: int) -> None:
        super()._check(params, prompt_len)
        for field in ("allowed_token_ids", "logit_bias"):
            if len(getattr(params, field) or ()) > TABLE_WIDTHS[field]:
                refuse(field, f"may have {TABLE_WIDTHS[field]} entries at most")
        most = TABLE_WIDTHS["stop_token_ids"]
        if params.min_tokens and len(params.all_stop_token_ids) > most:
            refuse("stop_token_ids", f"may have {most} entries with min_tokens, counting EOS")

    def _reads_kv_transfer_params(self) -> bool:
        return True
