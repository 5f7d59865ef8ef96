"""The stand-ins take torch_npu's arguments, and what they lack raises by name."""

import re
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from ascend_spec import emulator

pytestmark = pytest.mark.skipif(not emulator.is_active(), reason="concerns the emulator")


def test_arguments_are_those_of_the_real_schemas():
    from ascend_spec.emulator.operators.registry import STAND_INS, TORCH_NPU

    wheels = list(Path(sys.prefix).glob("reference/torch_npu-*.whl"))
    if not wheels:
        pytest.skip("scripts/test.sh fetches the torch_npu wheel that lists them")
    with zipfile.ZipFile(wheels[0]) as wheel:
        listing = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    schemas = {text.partition("(")[0]: text for text in re.findall(r"func: (_?npu_.*)", listing)}

    checked = 0
    for stand_in in STAND_INS:
        if stand_in.owner == TORCH_NPU and stand_in.name in schemas:
            real = torch._C.parse_schema(schemas[stand_in.name]).arguments
            names = ["x" if argument.name == "self" else argument.name for argument in real]
            assert list(stand_in.positional) == names[: len(stand_in.positional)], stand_in.name
            assert stand_in.keywords <= set(names), stand_in.name
            checked += 1
    assert checked > 20


def test_what_is_lacking_raises_by_name():
    import torch_npu

    x = torch.ones(2, 2)
    for call, name in [
        (lambda: torch_npu.npu_mla_prolog_v3(x), "torch_npu.npu_mla_prolog_v3"),
        (lambda: torch_npu.atb.npu_ring_mla(x), "torch_npu.atb.npu_ring_mla"),
        (lambda: torch.ops._C_ascend.mla_preprocess(x), "_C_ascend.mla_preprocess"),
        (lambda: torch_npu.npu_dynamic_quant(x, smooth_scales=x), "quant with smooth_scales"),
    ]:
        with pytest.raises(NotImplementedError, match=f"the NPU emulator has no .*{name}"):
            call()
    assert not hasattr(torch.ops._C_ascend, "mla_preprocess")
