"""A reasoning parser for the tiny models, whose marks are letters. vLLM loads it as a plugin."""

from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.deepseek_r1_reasoning_parser import DeepSeekR1ReasoningParser


@ReasoningParserManager.register_module("letters")
class LetterParser(DeepSeekR1ReasoningParser):
    start_token, end_token = "z", "l"
