"""Names the parts that an engine can serve without, as its `fallback` gauge does."""

from typing import Literal

Fallback = Literal["kernels", "sampler", "sampled_drafts", "lookup", "graphs", "nan_guard"]
MEANINGS: dict[Fallback, str] = {
    "kernels": "the Triton kernels failed their check, so the slower torch back end serves",
    "sampler": "the host's sampler is kept",
    "sampled_drafts": "drafts are argmax, as there is too little free memory to sample them",
    "lookup": "no drafts are looked up, as that failed its check or has no memory",
    "graphs": "some steps or the drafter run without their graphs, and are slower",
    "nan_guard": "the NaN guard is off, as the device produces no NaN",
}
