"""One spelling for what Unicode, LaTeX and Markdown write in several ways."""

import re
import unicodedata
from collections.abc import Callable


def _unfolded(template: str) -> Callable[[re.Match[str]], str]:
    return lambda match: template % unicodedata.normalize("NFKC", match[0])


_SPELLINGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    "[⁻⁺⁰¹²³⁴-⁹]+": _unfolded("^{%s}"),
    "[₀-₉]+": _unfolded("_{%s}"),
    "[¼-¾⅐-⅞]": _unfolded(" %s"),
    ".+": _unfolded("%s"),
    "[−–‐]": "-",
    "⁄": "/",
    r"<<[^<>=]*=[^<>=]*>>": "",  # GSM8K's notes for a calculator
    "’": "'",
    r"(?<!\\)\\[()\[\]]|\$\$": "",
    r"(?<!\\)\$((?:\\\$|[^$\n]){1,500}?)(?<!\\)\$(?!\d)": r"\1",  # Any other dollar sign is money.
    r"\\([$%])": r"\1",
    r"\\(?:text|math)(?:|bf|rm|it|normal) *\{([^{}]*)\}|\\mbox\{([^{}]*)\}": r" \1\2 ",
    r"\\(?:text|math)(?:bf|rm) *\{((?:[^{}]|\{[^{}]*\})*+)\}": r" \1 ",
    r"\\! *|\\(?:left|right|displaystyle|rm)(?![a-z])|\\(?:begin|end)\{(?:align|equation)\w*\*?\}|&(?==)": "",
    r"(?<!\\)\\[,;: ]|\\q?quad|~|[^\S\n]": " ",
    r"\\(?:[Rr]ightarrow|implies|therefore)|[=-]>": "→",
    r"\{,\}": ",",
    r"\\[dt]frac": r"\\frac",
    r"\^\{ *\\circ *\}|\^ *\\circ|\\degree": "°",
    r"\\approx": "≈",
    r"\\mu +(?=[a-zA-Z])": "μ",
    r"\\Omega": "Ω",
    r"(?<=[\w)])\*\*(?=-?\d)(?![^*\n]{0,40}\*\*(?!\d))": "^",
    r"\*\*|__|`|(?<![\w)}])\*([^\s*][^*\n]{0,99})\*(?![\w(])": r"\1",
    " +": " ",
    r"(?<=\d)\.(?=/)|(?<![\d:.])0(?=\d:\d\d)": "",  # as in -1./2 and 03:30
    r"(?i)\b(?:negative|minus) (?=[$\d.\\])|负(?=\d)": "-",
    r"(?i)(?<=\d) ?\(?([ap])\.m\b\.?\)?": r" \1m",
    r"(?<=\d) ?\^\{? ?(st|nd|rd|th) ?\}?": r"\1",
    r"(?<![\w.,/^])[1-9]\d{0,2}(?: \d{3}(?![\d/]))+": lambda number: number[0].replace(" ", ""),
}
# A text with a word and no sign of a formula. One or two Latin or Greek letters are a symbol, as R or Co is.
_WORDS = re.compile(r"(?i)(?!.*[\\^_=+*/]).*?(?:[^\W\d]{3}|[^\W\da-zα-ω]|\b(?:no|ok)\b)")
_PATTERNS = [(re.compile(pattern), usual) for pattern, usual in _SPELLINGS.items()]


def plain(text: str) -> str:
    r"""`text` without styling or math delimiters: `**$1{,}200\text{ m}²$**` becomes `1,200 m ^{2}`."""
    for pattern, usual in _PATTERNS:
        text = pattern.sub(usual, text)
    return text.strip()


def with_slashes(text: str) -> str:
    r"""`\frac{1}{2}` becomes `1/2`, and `3\frac{1}{2}` becomes `3 1/2`."""
    text = re.sub(r"(?<=\d)\\frac", r" \\frac", text)
    return re.sub(r"(?<!\^)\\frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))(?![\d^])", r"\1\2/\3\4", text)


def same_text(first: str, second: str) -> bool:
    """Spacing, quotes around the whole, a closing full stop and the letter case of words do not count."""

    def key(text: str) -> str:
        text = " ".join(with_slashes(text).split())
        text = text.casefold() if _WORDS.match(text) else text
        text = re.sub(r"""\A["“«'](.+?)\.?["”»']\.?\Z|\A\(([A-Za-z])\)\.?\Z""", r"\1\2", text)
        text = re.sub(r"[.。]\Z|(?<=[^\W\d]{2})!\Z", "", text).strip()
        return re.sub(r" ?([^\w .,]) ?|(?<=,) (?!\d{3}\b)|(?<=\d) (?=[A-Za-z]\b)", r"\1", text)

    return key(first) == key(second) != ""
