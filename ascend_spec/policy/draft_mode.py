"""Names the kinds of draft."""

from enum import Enum


class DraftMode(Enum):
    """Says how drafts are chosen, for a server or for one request."""

    ARGMAX = "argmax"  # The drafter's likeliest token.
    SAMPLED = "sampled"  # Drawn from the drafter's q, which is kept for the verifier.
    COUPLED = "coupled"  # Drawn with the noise that the target will use, so no q is kept.
    ADAPTIVE = "sampled or argmax"  # For an engine alone. Online, it draws while that is faster.
