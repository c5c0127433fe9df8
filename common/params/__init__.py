"""Params files: every dialect is translated once, here, into one form."""

from modelzoo.common.params.load import load_params
from modelzoo.common.params.section import Section, reads
from modelzoo.common.params.view import Params

__all__ = ["Params", "Section", "load_params", "reads"]
