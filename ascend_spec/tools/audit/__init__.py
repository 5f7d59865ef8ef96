"""Tests whether the output is distributed as the target model's: `ascend-spec audit`."""
