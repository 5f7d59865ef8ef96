"""Every place where this adapter touches the host."""

from ascend_spec.hosts.hooks import SHARED_HOOKS, Hook

_GPU = "vllm.v1.worker.gpu"

HOOKS = (
    *SHARED_HOOKS,
    Hook(
        "vllm_ascend.worker.v2.model_runner:NPUModelRunner",
        ("load_model", "execute_model", "sample"),
        in_worker=True,
    ),
    Hook(
        f"{_GPU}.spec_decode.speculator:DraftModelSpeculator",
        ("sample_draft", "compute_draft_logits", "propose", "capture", "init_cudagraph_manager"),
        in_worker=True,
    ),
    Hook(
        f"{_GPU}.spec_decode.rejection_sampler:RejectionSampler",
        ("_get_logprobs_tensors",),
        in_worker=True,
    ),
    Hook(
        f"{_GPU}.sample.sampler:Sampler", ("add_request", "apply_sampling_params"), in_worker=True
    ),
    Hook(
        f"{_GPU}.sample.states:SamplingStates",
        ("add_request", "masks_logits", "apply_temperature", "apply_min_p"),
        in_worker=True,
    ),
    Hook(
        f"{_GPU}.structured_outputs:StructuredOutputsWorker",
        ("apply_grammar_bitmask",),
        in_worker=True,
    ),
)
