"""`ascend-spec acceptance`: how many drafts are accepted, and whether that pays."""
