"""Llama, Mixtral, Qwen2, Qwen3 and Granite. test_families.py has their variants."""

from families import Case
from tiny_models import FAMILIES, TinyModel

CASES = {family: Case(TinyModel(family).config()) for family in FAMILIES}
