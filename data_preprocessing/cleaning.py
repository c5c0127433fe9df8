"""Optional changes to text before it is tokenized."""

import re
import unicodedata

from modelzoo.data_preprocessing.options import Options
from modelzoo.errors import import_extra

_WIKITEXT = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r" @([-,.])@ ", r"\1"),
        (r" ([,.:;!?])(?=\s|$)", r"\1"),
        (r"([(\[{]) ", r"\1"),
        (r" ([)\]}])", r"\1"),
        (r'" ([^"\n]*?) "', r'"\1"'),
        (r" ('s|n't)\b", r"\1"),
        (r"(?<==) (?==)", ""),
        (r" ?\n ?", "\n"),
    )
]


def clean(text: str, options: Options) -> str:
    if options.ftfy:
        text = import_extra("ftfy", "--ftfy").fix_text(text, normalization=options.normalize or "NFC")
    elif options.normalize:
        text = unicodedata.normalize(options.normalize, text)  # type: ignore[arg-type]
    for pattern, replacement in _WIKITEXT if options.wikitext_detokenize else ():
        text = pattern.sub(replacement, text)
    return text
