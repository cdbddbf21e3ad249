"""The units that may follow a number, and when two of them agree."""

import re
from collections import Counter

# Between commas: a unit's symbol, then its other names.
_NAMES = """m meter metre 米, km kilometer kilometre 千米 公里, cm centimeter centimetre 厘米,
mm millimeter millimetre, nm nanometer, in inch inche, ft foot feet, yd yard, mi mile, g gram 克,
kg kilogram kilo 千克, mg milligram, lb pound £, oz ounce, ton tonne, l liter litre, ml milliliter millilitre,
gal gallon, s sec second 秒, ms millisecond, min minute 分钟, h hr hour 小时, day 天, week, month, yr year,
$ dollar usd, ¢ cent, € euro eur, ¥ yen yuan 元, ₹ rupee, % percent, ° deg degree 度, rad radian, c celsius,
f fahrenheit, k kelvin, n newton, j joule, w watt, v volt, a amp ampere, ω ohm, hz hertz, pa pascal,
mol mole, cal calorie, kwh, atm, erg, am, pm, bc bce, ad ce, unit"""
_SYMBOLS = {name: names.split()[0] for names in _NAMES.split(",") for name in names.split()}
_COMPOUNDS = {"mph": "mi/h", "kph": "km/h", "kmph": "km/h"}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "squared": 2, "cubed": 3}

_WORDS = "|".join(name for name in [*_SYMBOLS, *_COMPOUNDS] if len(name) > 1 or not name.isascii())
_ONE = (
    rf"(?:(?i:square|sq\.?|cubic) )?(?:[$%°]|(?:(?!(?:in|am) [a-z]{{2}})(?i:(?:{_WORDS})s?)"
    r"|[GMkmμnp]?(?:[mgsNJWVLFΩ]|Hz|Pa|eV|pc|mol)|[GMk][B]|[mμ]A|[hlCKT]|A(?! [a-z]{2}))"
    r"(?![A-Za-z'&]|(?<= .)-[a-z]{4}))"
    r"(?: ?\^(?:-?\d|\{-?\d\})| squared| cubed)?"
)
UNIT = rf"{_ONE}(?:(?: ?(?:/|[·*]|\\cdot|per ) ?| |(?<=°)){_ONE}){{0,5}}"
"""A pattern for a unit of measure, such as `kg`, `square feet` or `m/s^2`."""

_NO_NOUN = re.compile(
    r"a|an|the|and|or|but|so|as|if|is|are|was|were|will|would|ha[sd]|have|of|in|on|at|to|for|by|from|with"
    r"|per|each|every|total|altogether|together|overall|left|now|then|here|there|because|since|after|before"
    r"|when|which|that|this|it|i|we|you|he|she|they|too|again|today|remains?|units?|\w{3,}(?:ly|ing|ed)"
)


def measure(unit: str) -> dict[str, int]:
    """The power of each symbol in a text that `UNIT` matches: `m/s^2` gives `{"m": 1, "s": -2}`."""
    powers: Counter[str] = Counter()
    sign, factor, last = 1, 1, ""
    for token in re.findall(r"-?\d|[^\W\d_]+|[/$%°£¢€¥₹]", _COMPOUNDS.get(unit, unit).replace(r"\cdot", " ")):
        word = token.lower()
        if word in ("/", "per"):
            sign = -1
        elif word in ("squared", "cubed") or word[-1].isdigit():
            powers[last] += sign * ((_POWERS.get(word) or int(word)) - 1)
        elif word in _POWERS:
            factor = _POWERS[word]
        else:  # Letter case counts only where it tells mega from milli.
            symbol = _SYMBOLS.get(word) or _SYMBOLS.get(word.removesuffix("s"), word)
            last = token if re.fullmatch("M([WVJNΩ]|Hz|Pa|eV)", token) else symbol
            powers[last] += sign * factor
            factor = 1
    return {symbol: power for symbol, power in powers.items() if symbol != "unit"}


def nouns(text: str) -> set[str]:
    """The stems of the words at the start of `text` that may say what a number counts."""
    found: set[str] = set()
    for word in re.split(r"[^a-z ]", text.lower().lstrip(" ("))[0].split()[:3]:
        if _NO_NOUN.fullmatch(word):
            break
        found.add(re.sub("(?:ie|e|y)?s?$", "", word, count=1))
    return found - {"mor", "fewer", "les"}
