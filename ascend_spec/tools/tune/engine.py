"""Runs an engine in this process that can draft in every way that is to be measured."""

import copy
import re
from dataclasses import fields
from typing import Any

from ascend_spec.hosts.planning.plan import Plan
from ascend_spec.options import KEY
from ascend_spec.policy.choice import Choice
from ascend_spec.policy.draft_mode import DraftMode
from ascend_spec.tools import ToolError, one_line
from ascend_spec.tools.acceptance.engine import EngineSource
from ascend_spec.tools.launch.serve_command import ServeCommand
from ascend_spec.tools.launch.serve_words import OF_SPECULATION
from ascend_spec.tools.tune.advice import TUNED_OPTIONS, TUNED_SPECULATION, without
from ascend_spec.tools.tune.results import ARGMAX, Results, Setting


class TunableEngine(EngineSource):
    def __init__(self, given: Any, results: Results, has_temperature: bool) -> None:
        """Starts the engine, and lists in `results` the settings to try.

        `given` are vLLM's `EngineArgs`.
        """
        args = _opened_up(given, {"draft_len_schedule": "auto"})
        try:  # The config alone is quick to build, and says whether K can vary.
            _opened_up(args, {"draft_len_schedule": "auto"}).create_engine_config()
        except Exception as error:
            if "draft_len_schedule cannot work" in (cause := one_line(error)):
                results.notes.append(f"Only one K is measured: {cause.partition('. ')[0]}.")
                args = _opened_up(given, {})
        super().__init__(args)
        config = self.engine.vllm_config
        if (plan := Plan.of(config)) is None:
            self.close()
            raise ToolError("tune needs the plugin, which is off. See `ascend-spec doctor`.")
        self._scheduler, self._has_rules = self.engine.engine_core.engine_core.scheduler, False
        self.most_requests: int = config.scheduler_config.max_num_seqs
        # The scheduler runs a step ahead, and drafts are made a step before that. A captured
        # drafter is then slow once more.
        self.steps_to_take_hold = 2 + _captures_the_drafter(config)
        kinds = [ARGMAX]
        if not has_temperature:
            results.notes.append("At temperature 0, all kinds of draft and all rules are alike.")
        elif plan.draft_mode is not DraftMode.ADAPTIVE:
            results.notes.append("The plugin cannot sample this drafter, so only K is measured.")
        else:
            kinds += (
                [plan.requested_rule]
                if plan.requested_rule == "block"
                else ["standard", "block", "coupled"]
            )
            self._has_rules = True
        if "coupled" in kinds and _captures_the_drafter(config):
            kinds.remove("coupled")
            results.notes.append(
                "`coupled` is not measured: a captured drafter cannot switch to it."
            )
        shapes = plan.shapes or [plan.shape_of()]
        # Lookup does the same under every kind of draft, so fewer passes are tried under one.
        usual = kinds[:2][-1:]
        results.tried = [
            Setting(shape.length, kind, shape.lookups)
            for shape in shapes
            for kind in (usual if shape in plan.further_shapes else kinds)
            if shape.length or kind == ARGMAX
        ]

    def force(self, setting: Setting) -> None:
        sampled = setting.drafts != ARGMAX
        rule = (setting.drafts if sampled else "standard") if self._has_rules else None
        choice = Choice(setting.length, sampled, setting.lookups)
        self._scheduler.draft_controller.force_drafts(choice, rule)

    def abort(self, request_ids: list[str]) -> None:
        self.engine.abort_request(request_ids)
        while self.engine.engine_core.engine_core.batch_queue:  # Steps that were under way.
            self.engine.step()


def _opened_up(given: Any, options: dict[str, Any]) -> Any:
    args, additional = copy.copy(given), dict(given.additional_config or {})
    args.speculative_config = without(given.speculative_config, TUNED_SPECULATION)
    args.additional_config = additional | {
        KEY: without(additional.get(KEY), TUNED_OPTIONS) | options
    }
    args.compilation_config = copy.deepcopy(given.compilation_config)  # vLLM fills it in.
    args.enable_prefix_caching = False  # Prompts come round again, and would then cost nothing.
    return args


def _captures_the_drafter(config: Any) -> bool:
    speculative = config.speculative_config
    is_eager = speculative.enforce_eager or speculative.method == "draft_model"
    return bool(config.compilation_config.cudagraph_mode.has_full_cudagraphs() and not is_eager)


_OF_THE_CLUSTER = re.compile(
    r"data-parallel-.*|api-server-count|headless|nnodes|node-rank|master-.*|kv-transfer-config"
)


def one_replica(command: ServeCommand, notes: list[str]) -> tuple[Any, ServeCommand]:
    """Reduces a command to the one replica that is measured: its `EngineArgs`, and its flags."""
    command = command.with_its_config_file()
    engine_args = command.without(_OF_THE_CLUSTER.fullmatch).engine_args()
    if not engine_args.speculative_config:
        raise ToolError("tune needs a drafter. Add --speculative-config.")
    _check_a_replica_stands_alone(command.engine_args())
    known = [entry.name.replace("_", "-") for entry in fields(engine_args)]

    def is_left_out(name: str) -> bool:
        is_short = len(name) <= 3  # As -tp. Only the engine's flags have such forms.
        is_known = is_short or name in known or name.removeprefix("no-") in known
        return bool(_OF_THE_CLUSTER.fullmatch(name)) or not is_known

    if left_out := [flag.name for flag in command.flags if flag.name and is_left_out(flag.name)]:
        names = ", ".join(f"--{name}" for name in dict.fromkeys(left_out))
        notes.append(f"One replica is measured, without a server, so these are left out: {names}.")
    return engine_args, command.without(is_left_out)


def _check_a_replica_stands_alone(whole: Any) -> None:
    """Raises if the rest of the cluster holds a part of the weights, as MoE ranks do."""
    if whole.nnodes > 1 or (whole.data_parallel_size > 1 and whole.create_model_config().is_moe):
        raise ToolError(
            "this model is spread over nodes or data-parallel ranks, and tune starts only one "
            'engine. Start the deployment with "draft_len_schedule": "auto", and give --url.'
        )


def flags_without_speculation(command: ServeCommand) -> list[str]:
    """Returns the flags, less the model, for an engine with no drafter and no option of ours."""
    flags = command.without(lambda name: OF_SPECULATION.fullmatch(name) or name == "model").flags
    return [word for flag in flags[1:] for word in flag.words]
