"""Functions that tests run inside a worker, to watch it or to get in its way."""

import torch


def record_drafts(worker):
    """Keep the drafts of every step, made with NaN in the rows that the step does not fill."""
    drafter = worker.model_runner.drafter
    propose, worker.drafts = drafter._propose, []

    def recording(*args, **kwargs):
        for name in ("hidden_states", "_hidden_shard"):
            getattr(drafter, name, torch.empty(0)).fill_(torch.nan)
        drafts = propose(*args, **kwargs)
        worker.drafts.append((len(kwargs["target_token_ids"]), drafts.tolist()))
        return drafts

    drafter._propose = recording


def recorded_drafts(worker):
    return worker.drafts


def record_drafter_rows(worker):
    """Keep (tokens, rows of hidden states) for each pass of the drafter."""
    worker.drafter_rows = []
    model = worker.model_runner.drafter.model
    forward = model.forward

    def recording(*args, **kwargs):
        tokens = len(kwargs["input_ids"])
        worker.drafter_rows.append((tokens, len(kwargs.get("hidden_states", ()))))
        return forward(*args, **kwargs)

    model.forward = recording


def recorded_drafter_rows(worker):
    return worker.drafter_rows


def bias_the_sampler(worker):
    """From now on each draft looks likelier to the target than it is."""
    backend = worker.model_runner.rejection_sampler.backend
    verify = backend.verify

    def over_accepting(logits, cu_num_logits, drafts, *rest):
        size, width = drafts.shape
        starts = torch.arange(size) * (width + 1) if cu_num_logits is None else cu_num_logits[:-1]
        logits = logits.clone()
        if width:
            logits[starts, drafts[:, 0].clamp(min=0)] += 1
        return verify(logits, cu_num_logits, drafts, *rest)

    backend.verify = over_accepting


def class_names(worker):
    runner = worker.model_runner
    parts = (worker, runner, getattr(runner, "rejection_sampler", None), runner.drafter)
    return [f"{cls.__module__}.{cls.__name__}" for part in parts for cls in type(part).__mro__]
