"""Functions that tests run inside a worker, to watch it or to get in its way."""

import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.host import IS_V1


def drafter_of(worker):
    return worker.model_runner.drafter if IS_V1 else worker.model_runner.speculator


def verifier_of(worker):
    return worker.model_runner.rejection_sampler.verifier


def recorded(worker, name):
    return getattr(worker, name)


def before(owner, name, watch):
    """Call `watch` with the arguments of every call of a method."""
    method = getattr(owner, name)

    def watched(*args, **kwargs):
        watch(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, watched)


def record_drafts(worker):
    """Keep the drafts of every step, made with NaN in the rows that the step does not fill."""
    drafter, name = drafter_of(worker), "_propose" if IS_V1 else "propose"
    propose, worker.drafts = getattr(drafter, name), []

    def recording(*args, **kwargs):
        for buffer in ("hidden_states", "_hidden_shard"):
            getattr(drafter, buffer, torch.empty(0)).fill_(torch.nan)
        drafts = propose(*args, **kwargs)
        worker.drafts.append(drafts.tolist())
        return drafts

    setattr(drafter, name, recording)


def record_draft_logits(worker):
    """Keep the first row of each of the drafter's logits. They show what an argmax may hide."""
    model, worker.draft_logits = drafter_of(worker).model, []
    compute_logits = model.compute_logits

    def recording(*args, **kwargs):
        logits = compute_logits(*args, **kwargs)
        worker.draft_logits.append(logits[0].nan_to_num(nan=1e4, neginf=0).tolist())
        return logits

    model.compute_logits = recording


def record_kinds_of_draft(worker):
    """Keep, for each step that verifies sampled drafts, the kinds of request in it."""
    verifier, worker.kinds = verifier_of(worker), []

    def kind(request):
        if request.is_always_coupled:
            return "seeded" if request.seeded else "grammar"
        return (
            "coupled_request_ids"
            if request.id in verifier.draft_sampler.coupled_request_ids
            else "sampled"
        )

    def watch(inputs):
        if inputs.drafts.shape[1] and verifier.draft_sampler.distributions(inputs.requests):
            worker.kinds.append(set(map(kind, inputs.requests.requests)))

    before(verifier, "verify", watch)


def with_draft_slots(count):
    """For `before`: the draft cache holds so many requests."""

    def install():
        from ascend_spec.step import drafts

        drafts.slots_within = lambda *args: count

    return install


def record_drafter_rows(worker):
    """Keep (tokens, rows of hidden states) for each pass of the drafter."""
    worker.drafter_rows = []

    def watch(input_ids, hidden_states=(), **kwargs):
        worker.drafter_rows.append((len(input_ids), len(hidden_states)))

    before(drafter_of(worker).model, "forward", watch)


def record_steps(worker):
    """Keep each step's rows per request, drafter passes, graph replays and rows of grammar mask."""
    runner, worker.steps = worker.model_runner, []
    execute = runner.execute_model

    def recording(scheduler_output, *args, **kwargs):
        counts = scheduler_output.num_scheduled_tokens
        in_order = sorted(counts, key=lambda name: int(name.partition("-")[0]))
        replayed_before = replays(worker)
        output = execute(scheduler_output, *args, **kwargs)
        if counts:
            step = {"rows": [counts[name] for name in in_order], "drafter_passes": 0}
            worker.steps.append({**step, "replays": replays(worker) - replayed_before})
        return output

    def count_pass(model, *args, **kwargs):
        if model is drafter:  # A draft model has the target's class.
            worker.steps[-1]["drafter_passes"] += 1

    def note_mask(grammar_output):
        worker.steps[-1]["mask_rows"] = grammar_output and len(grammar_output.grammar_bitmask)

    runner.execute_model = recording
    drafter = drafter_of(worker).model
    before(type(drafter), "__call__", count_pass)  # A compiled model's `forward` is not called.
    before(runner, "sample_tokens", note_mask)


def mask_rows_for(logit_rows, max_drafts):
    """0.35 pads each request's mask to the longest draft, and reads its real rows."""
    return logit_rows if IS_V1 else max_drafts + 1


def replays(worker):
    """Since the first call of this function."""

    def count(graph):
        worker.replays += 1

    if not hasattr(worker, "replays"):
        worker.replays = 0
        before(torch.npu.NPUGraph, "replay", count)
    return worker.replays


def move_the_draft_seeds(worker):
    """The fault of a rebound input: a captured drafter goes on reading the old tensor."""
    buffers = verifier_of(worker).draft_sampler._buffers
    buffers["seeds"] = buffers["seeds"].clone()


def bias_the_sampler(worker):
    """From now on the target's likely tokens look likelier than they are, as under a lax rule."""
    backend = verifier_of(worker).backend
    verify = backend.verify
    backend.verify = lambda logits, *rest, **more: verify(logits * 1.3, *rest, **more)


def set_embedding(worker, token, value):
    """Returns the row that it replaces."""
    model = worker.model_runner.get_model()
    layer = getattr(model, "language_model", model).model.embed_tokens
    if not hasattr(layer, "weight"):  # A later stage of a pipeline.
        return None
    table, token = layer.weight.data, token - layer.shard_indices.org_vocab_start_index
    if not 0 <= token < len(table):  # Another rank holds it.
        return None
    old = table[token].tolist()
    table[token] = torch.tensor(value)
    return old


def break_the_drafter(worker):
    drafter_of(worker).model.model.norm.weight.data.fill_(torch.nan)


def randomise_the_drafter(worker):
    """But for what it shares with the target."""
    shared = {weight.data_ptr() for weight in worker.model_runner.get_model().parameters()}
    generator = torch.Generator().manual_seed(0)
    for weight in drafter_of(worker).model.parameters():
        if weight.is_floating_point() and weight.data_ptr() not in shared:
            weight.data.copy_(torch.randn(weight.shape, generator=generator))


def cache_holds_nan(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    caches = tree_leaves([getattr(layer, "kv_cache", []) for layer in layers])
    assert caches
    return any(cache.isnan().any() for cache in caches)


def parts_of_the_plugins(*parts):
    """Our classes among these objects', and the methods that a wrapper of ours has taken."""
    parts = [part for part in parts if part is not None]
    names = [f"{cls.__module__}.{cls.__name__}" for part in parts for cls in type(part).__mro__]
    for part in parts:
        codes = {name: getattr(value, "__code__", None) for name, value in vars(part).items()}
        names += [
            f"ascend_spec.wrapped.{name}"
            for name, code in codes.items()
            if code and "ascend_spec/hosts" in code.co_filename
        ]
    return [name for name in names if name.startswith("ascend_spec.")]


def worker_parts(worker):
    runner = worker.model_runner
    samplers = (runner.sampler, getattr(runner, "rejection_sampler", None))
    batch = getattr(runner, "input_batch", None)
    return parts_of_the_plugins(worker.worker, runner, *samplers, drafter_of(worker), batch)


def record_lookups(worker):
    """Keep an entry for each request of each step whose context the worker follows.

    `request` is its place in the order of arrival, and `end` the length of its context.
    """
    state, worker.lookups, positions = worker.spec_state, [], []
    completed = state.completed

    def recording(drafts, shape):
        (names, token_ids), own = state._sampled, drafts[:, : shape.passes].tolist()
        ends = (positions.pop() + (token_ids >= 0).sum(1)).tolist()
        final, order = completed(drafts, shape), state.step_config.lookup
        for row, name in enumerate(names):
            if order is None or name in order.slots:
                entry = {"request": int(name.partition("-")[0]), "end": ends[row], "shape": shape}
                entry |= {"own": own[row], "drafts": final[row, : shape.length].tolist()}
                worker.lookups.append(entry | {"may_replace": order and name in order.replaceable})
        return final

    before(state.verifier, "prepare_drafts", lambda _, at, __: positions.append(at.clone()))
    state.completed = recording


def record_drafter_work(worker):
    """Keep, for each step, the rows of each of the drafter's passes, and whether a graph ran it.

    One of its matrices is watched, as a replay runs none of the model's Python.
    """
    drafter, name = drafter_of(worker), "_propose" if IS_V1 else "propose"
    shared = {weight.data_ptr() for weight in worker.model_runner.get_model().parameters()}
    weight = next(
        weight
        for name, weight in drafter.model.named_parameters()
        if name.endswith(("eh_proj.weight", "o_proj.weight")) and weight.data_ptr() not in shared
    )
    propose, worker.drafter_work = getattr(drafter, name), []

    class Watch(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
            if not getattr(func, "is_view", True) and weight.data_ptr() in [
                arg.data_ptr() for arg in tensors[1:]
            ]:
                in_graph = any(frame.name == "resume" for frame in traceback.extract_stack())
                worker.drafter_work[-1].append((len(tensors[0]), in_graph))
            return func(*args, **(kwargs or {}))

    def recording(*args, **kwargs):
        worker.drafter_work.append([])
        with Watch():
            return propose(*args, **kwargs)

    setattr(drafter, name, recording)


def scale_the_drafters_norms(worker, factor):
    layers = drafter_of(worker).model.named_parameters()
    for weight in (weight for name, weight in layers if "input_layernorm" in name):
        worker.healthy = getattr(worker, "healthy", weight.data.clone())
        weight.data.copy_(worker.healthy * factor)
