"""Takes the place of `torch_npu` under `ascend-spec emulate`; torch loads it as it would that."""

import sys


def _autoload() -> None:
    """Serves as torch's entry point. It stands first because importing torch below may call it."""


from ascend_spec.emulator.install import install  # noqa: E402

install(sys.modules[__name__])
