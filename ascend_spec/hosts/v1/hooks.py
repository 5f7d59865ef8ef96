"""Every place where this adapter touches the host."""

from ascend_spec.hosts.hooks import SHARED_HOOKS, Hook

HOOKS = (
    *SHARED_HOOKS,
    Hook(
        "vllm.v1.core.sched.scheduler:Scheduler",
        ("_update_after_schedule", "update_draft_token_ids"),
    ),
    Hook("vllm.v1.engine.input_processor:InputProcessor", ("__init__", "_validate_params")),
    Hook(
        "vllm_ascend.worker.model_runner_v1:NPUModelRunner",
        ("execute_model", "_update_states", "sample_tokens", "_sample", "load_model"),
        in_worker=True,
    ),
    Hook(
        "vllm_ascend.sample.rejection_sampler:AscendRejectionSampler", ("forward",), in_worker=True
    ),
    Hook(
        "vllm_ascend.spec_decode.llm_base_proposer:AscendSpecDecodeBaseProposer",
        (
            "_get_model",
            "_propose",
            "_run_merged_draft",
            "dummy_run",
            "set_inputs_first_pass",
            "maybe_pad_and_reduce",
            "maybe_all_gather_and_unpad",
        ),
        in_worker=True,
    ),
)
