"""Makes the plan that every process of an engine follows, from vLLM's config."""
