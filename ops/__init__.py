"""The back ends, which do all work on whole rows of logits. `interface.py` defines them."""
