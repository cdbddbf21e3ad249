"""Finding the result in a text: its formula, without the words around it, and its unit."""

import re
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction

from objectives_envs.text._notation import plain, with_slashes
from objectives_envs.text._units import UNIT, measure, nouns

_FUNCTION = r"(?:sqrt|log|ln|exp|(?:arc)?(?:sin|cos|tan)h?|cot|csc|mod|pi)(?![a-z])"
_SIGN = r"[\d^_+*/={}]"
# Letters are variables if there is one, or if a few touch a sign. Otherwise they are words.
_LETTERS = (
    rf"(?<![A-Za-zÀ-ɏ'])(?:{_FUNCTION}"
    rf"|(?:(?![aAI] [A-Za-z]{{2}}|by|.(?:-[a-z]{{4}}|&[A-Z]))(?:[A-Za-z]|[abcxyz]{{2,3}})"
    rf"|(?<={_SIGN})[A-Za-z]{{2,3}}|[A-Za-z]{{2,3}}(?=[\^_+*/]))(?![A-Za-zÀ-ɏ']))"
)
_ATOM = (
    r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|\\[{}\\|]|\d++(?:[.,:]\d++)*+|(?<![\w.])\.\d+"
    rf"|[-+*/^_=<>≈≠≤≥±×÷·√∛∞∪!|&%°$€£¥₹α-ωΩ()\[\]{{}}]|{_LETTERS}"
)
_IN_BRACKETS = rf",(?=(?: ?(?:(?![(\[])(?>{_ATOM})|,)){{1,40}}?(?<=[)\]}}]))"
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "万": 10**4, "lakh": 10**5, "million": 10**6}
_SCALES |= {"crore": 10**7, "亿": 10**8, "billion": 10**9, "bn": 10**9, "trillion": 10**12}
SCALE = rf"(?: ?(?i:{'|'.join(_SCALES)})s?(?![a-z]))*"
FORMULA = re.compile(rf"(?:{_ATOM})(?: ?(?:{_ATOM}|{_IN_BRACKETS}))*+(?:(?<=/){UNIT}|{SCALE}(?: ?{UNIT})?)")
_UNIT_AT_END = re.compile(
    rf"(?:(?<=[\d}})π])|(?<=pi))({SCALE})(?:(?: |-(?=[a-z]{{3}}))?({UNIT}))?"
    r"(?:/(?!pi|[abcxyz]+\Z)(?:[a-z]{2,})?)?\Z"
)
_EQUALS = re.compile(r"(?<![<>!])[=≈](?![^{}]{0,99}\})")
_DECIMAL = re.compile(
    r"([-+]?) ?(?:([1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?)|(\d+(?:[.,]\d+)?|\.\d+))"
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|[×·x*]) ?10 ?\^ ?[{(]?)([-+]?\d{1,3})[})]?)?(?:st|nd|rd|th)?"
)
# Words that make the number beside them something other than the result.
_CLAUSE_START = re.compile(r"(?i)[,.;:!?\n=→。]|\b(?:is|are|was|were|so|and|then|thus|therefore|hence)\b")
_DENIAL = re.compile(
    r"(?i)(?:\b(?:not|cannot|never|neither|nor|except|unless|if|whether)|n't|\bbut(?= \Z))\b|不是"
)
_DISBELIEF = re.compile(r"(?i)(?:(?:\bnot|n't) (?:think|believe|sure|true)|\bdoubt)\b[^,.;:\n]*\Z")
_HEDGE = re.compile(
    r"(?i)\b(?:at (?:least|most)|(?-i:Or)|maybe|perhaps|possibly|might|either|between)\b"
    r"|\b(?:up to|over|under|above|below|almost|nearly|[A-E]\)?,? or)[ (]*\Z"
)
# What must stand between two numbers for the second to be a result, and not a part of a range or a list.
_LINK = re.compile(
    r"(?i)[:=→]|[^\x00-\u024f]|[a-z]{2}.*[,.;\n]|[,.;\n]\s*\S*[a-z]{2}|\b(?:is|are|was|were|be|ha[sd]|have|equals?"
    r"|[gm][ia][vk]es?|gets?|costs?|takes?|needs?|yields?|results?|leaves?|totals?|so|i|we|you|he|she|it|they)\b"
)
_OPERATOR_BEFORE = re.compile(
    r"(?:\bthan|\bplus|\btwice|\bbase|\d (?:times|over|out of|point)|(?:divided|multiplied) by"
    r"|(?:root|half|power|square|cube) of) \Z",
    re.IGNORECASE,
)
_PARTS = r"(?:half|halve|third|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)th)"
_DENIED_AFTER = re.compile(
    rf"[ -]?(?:(?:\w+ )?and[ -](?:a|one|two|three|four)[ -](?:{_PARTS}|quarter)s?|{_PARTS}s|squared|cubed"
    r"|factorial|to the (?:power|\w+th)|plus|minus|times [b-z]|mil|grand|below zero|or (?:more|less|fewer)"
    r"|\w+illi?(?:on|ard)\w*|mio|mrd|mn|[十百千]\w*|is (?:not|wrong|incorrect))\b",
    re.IGNORECASE,
)
_LONE_LETTER = re.compile(r"(?<![A-Za-z\\°])[A-Za-z](?![A-Za-z])")
_NAME = re.compile(
    r"(?:m?\\[A-Za-z]+ ?)?(?:[^\W\d_]+\d?|\{[A-Z]+\})?'*(?:_\w+|_\{[^{}]*\})?(?: ?\([\w, .-]+\))?"
)
_FUNCTION_OF = re.compile(rf"\\?{_FUNCTION}")
_NO_VARIABLE = re.compile(
    rf"(?<=[\d)] )x(?= [\d$(])|(?<=\d)x(?=\d)|(?<=\d) {UNIT}|\\(?:frac|times|cdot|div|binom)|\\?{_FUNCTION}"
)
_DIRECTION = re.compile(r" (more|less|fewer|left|right|up|down|before|after|above|below)\b")
_JOINER = re.compile(r"([ a-z]{0,20}?) ?(,|;|,? ?\b(?:and|or)|) ?")


@dataclass(frozen=True)
class Result:
    """What a text gives as its result.

    Attributes:
        written: The formula as it is written, with its unit, or the whole list that it ends.
        formula: The formula without its unit. It is empty if the text gives no single result.
        scale: The factor of a word such as "million".
        unit: The power of each unit of measure.
        counts: The stems of the words that say what is counted, such as "pears".
        direction: A word after the number that has an opposite, such as "more".
    """

    written: str = ""
    formula: str = ""
    scale: int = 1
    unit: dict[str, int] = field(default_factory=dict)
    counts: set[str] = field(default_factory=set)
    direction: str = ""

    @property
    def sides(self) -> list[str]:
        """The sides of an equation, or else the formula alone."""
        return [side.strip() for side in _EQUALS.split(self.formula)]

    @property
    def is_unsolved(self) -> bool:
        """Whether it is an equation in which no side before the last is a name such as `x`, or numbers."""
        return len(self.sides) > 1 and not any(
            (_NAME.fullmatch(side) and not _FUNCTION_OF.match(side))
            or not re.search(r"[^\W\d_π]", _NO_VARIABLE.sub("", side))
            for side in self.sides[:-1]
        )

    @property
    def number(self) -> Fraction | None:
        """The value of the last side, if that is a number in decimal or scientific notation."""
        if not (match := _DECIMAL.fullmatch(self.sides[-1][:1000])) or len(self.sides[-1]) > 1000:
            return None
        digits = match[2].replace(",", "") if match[2] else match[3].replace(",", ".")
        return Fraction(Decimal(f"{match[1]}{digits}e{match[4] or 0}")) * self.scale

    @property
    def value(self) -> Fraction | None:
        """Like `number`, but a fraction has a value too, and 50% is 1/2."""
        side = with_slashes(self.sides[-1])
        value = Fraction(side) if re.fullmatch(r"-?\d{1,9}/[1-9]\d{0,8}", side) else self.number
        return value / 100 if value and "%" in self.unit else value

    def restates(self, other: "Result") -> bool:
        """Whether an "or" between them joins two ways to say one thing, as in "120 minutes, or 2 hours"."""
        is_converted = bool(self.unit and other.unit and self.unit != other.unit)
        return is_converted or (self.value is not None and self.value == other.value)

    def agrees_in_unit(self, other: "Result") -> bool:
        if len({self.direction, other.direction} - {""}) > 1:
            return False
        if not (self.unit or self.counts) or not (other.unit or other.counts):
            return True
        return self.unit == other.unit and bool(self.unit or self.counts & other.counts)


def known_result(answer: str) -> Result:
    """Read a known answer. Only a clear unit is split off, so `2m` and `12 Angry Men` stay whole."""
    text = plain(answer).removesuffix(".").strip()
    bare, in_brackets = re.subn(
        rf"(?<=[\d}}]) \( ?({UNIT}|(?=.*[A-Za-z]{{3}})[A-Za-z ./-]+)\)\Z", r" \1", text
    )
    if match := FORMULA.match(bare):
        result, rest = read_formula(match), bare[match.end() :]
        if (
            in_brackets and result.formula and match.end() >= text.rindex(" (")
        ):  # as in "14 (pears)" or "3 (dozen)"
            return replace(result, written=text, scale=1)
        unit = match[0].removeprefix(result.formula)
        is_styled = re.search(r"\\(?:text|mathrm|mbox)", answer)
        is_clear = is_styled or re.fullmatch(r"[-+\d.,e]+ \S+", match[0]) or not _LONE_LETTER.search(unit)
        is_tail = re.fullmatch(r"[a-z ]*" if is_styled or result.unit else r"(?: [a-z]{3,})?", rest)
        is_title = re.search(r" (?!Cel|Fah|Kel)[A-Z][a-z]{2}|\d(?:st|nd|rd|th) ", bare)
        if is_clear and is_tail and not is_title and re.search(r"\d|\\pi", result.formula):
            return replace(result, written=text)
    return Result(text, text)


def is_doubted(before: str, *, bounds_count: bool = True) -> bool:
    """Whether the clause that `before` ends with denies what follows, or makes it a guess or a bound."""
    clause = _CLAUSE_START.split(before)[-1]
    return bool(
        _DENIAL.search(clause) or _DISBELIEF.search(before) or (bounds_count and _HEDGE.search(clause))
    )


def given_result(
    text: str, *, wants_number: bool, is_marked: bool = False, is_stated: bool = False
) -> Result:
    """Read the last formula of a text. A marked or stated answer must hold no other."""
    is_prose = not is_marked or re.match(r"\s*[A-Za-z]{2,} [\w$]", text)
    text = plain(
        re.sub(r"(?m)(?<=\n) *[-*] +|^ *\* +|(?<![\\!])!+(?=\s|\Z)", " ", text) if is_prose else text
    )
    formulas = [m for m in FORMULA.finditer(text) if _is_result(m, wants_number and bool(is_prose))]
    if not is_prose and (
        len(formulas) != 1 or re.search(r"[^\w\s.,:()。]", text.replace(formulas[0][0], ""))
    ):
        return Result(text, "" if "," in text and "=" in text else text)
    if not formulas or (is_marked and len(formulas) > 1):
        return Result()
    last = first = formulas.pop()
    while formulas and _are_listed(formulas[-1], first):
        first = formulas.pop()
    before = text[: first.start()][-80:]
    is_operand = _OPERATOR_BEFORE.search(before) or (formulas and not _is_linked(formulas[-1], first))
    if (is_stated and formulas) or (is_operand and not _EQUALS.search(last[0])):
        return Result()
    if not first[0].startswith("=") and is_doubted(before):
        return Result()
    if first is not last:
        listing = text[first.start() : last.end()].strip()
        return (
            Result(listing) if _is_open_choice(first, last) else replace(read_formula(last), written=listing)
        )
    result = read_formula(last, is_prose=not is_marked)
    return result if is_prose else replace(result, written=text)


def _is_linked(first: re.Match[str], second: re.Match[str]) -> bool:
    a, b = read_formula(first), read_formula(second)
    is_linked = _LINK.search(first.string[first.end() : second.start()][-200:])
    is_apart = re.search(r"[,.;\n]", first.string[first.end() : second.start()]) and (b.unit or b.counts)
    return bool(is_linked or a.restates(b) or (is_apart and (a.unit, a.counts) != (b.unit, b.counts)))


def _is_result(match: re.Match[str], wants_number: bool) -> bool:
    if wants_number:
        return bool(re.search(r"\d", match[0]))
    is_at_end = len(match.string) - match.end() <= 1 and re.search(r"\w", match[0])
    return bool(is_at_end or re.search(r"[\dπ∞]|\\[a-z]|\w ?[-+*/^=<>] ?\w", match[0]))


def read_formula(match: re.Match[str], *, is_prose: bool = False) -> Result:
    written, rest = _trimmed(match[0], is_prose), match.string[match.end() : match.end() + 60]
    if _DENIED_AFTER.match(rest):
        return Result()
    formula, scale, unit = written, 1, {}
    if (end := _UNIT_AT_END.search(written, max(len(written) - 100, 0))) and not _is_variable(end):
        formula, unit = written[: end.start()], measure(end[2] or "")
        for word in re.findall("|".join(_SCALES), end[1].lower()):
            scale *= _SCALES[word]
    if money := re.findall(r"[$€£¥₹]", formula):
        formula, unit = re.sub(r"[$€£¥₹] ?", "", formula), measure(money[-1])
    direction = way[1].replace("fewer", "less") if (way := _DIRECTION.match(rest)) else ""
    return Result(written, formula.strip(), scale, unit, set() if unit else nouns(rest), direction)


def _is_variable(end: re.Match[str]) -> bool:
    """Whether a letter that could be a unit belongs to the formula, as in `x^2 h`, `300K` or `1990s`."""
    if not re.fullmatch(r"[A-Za-z](?:\W.*)?", end[2] or ""):
        return False
    before = _EQUALS.split(end.string[: end.start()])[-1].strip()
    if end[0].startswith(" "):
        return not _DECIMAL.fullmatch(before) and bool(re.search(r"(?<![A-Za-z\\])[A-Za-z]", before))
    return not _DECIMAL.fullmatch(before) or bool(re.search(r"(?:\d0s|[KT]|\dm\^.*)\Z", end.string))


def _trimmed(formula: str, is_prose: bool) -> str:
    """Drop the signs and brackets that belong to the sentence."""
    formula = re.sub(r"\A(?:[ =≈)|]*[=≈)]|\([A-Ea-e]\)(?= \d)) ?", "", formula).rstrip(" (-=")
    if formula.count(")") + formula.count("]") > formula.count("(") + formula.count("["):
        formula = formula.removesuffix(")").removesuffix("]").rstrip()
    elif formula.count("(") > formula.count(")") + formula.count("]"):
        formula = formula.removeprefix("(")
    if is_prose:  # Numbers that a table's bars set apart are separate.
        formula = re.sub(r"\A.*\| (?=[^|]+ \|\Z)| \|\Z", "", formula)
    return re.sub(r"\A\(([^(),]+)\)\Z|\A\{((?:[^{},]|\{[^{}]*\})++)\}\Z", r"\1\2", formula).strip()


def _are_listed(first: re.Match[str], second: re.Match[str]) -> bool:
    """Whether two formulas make one list or choice ("7 or 8"), or one amount ("3 hours 5 minutes")."""
    if not (gap := _JOINER.fullmatch(first.string, first.end(), second.start())):
        return False
    a, b = read_formula(first), read_formula(second)
    if gap[1].strip() and not (a.counts and a.counts == b.counts and " " not in gap[1].strip()):
        return False
    if "or" in gap[2]:
        return not a.restates(b)
    if gap[2] in (",", ";"):
        return (a.unit, a.counts) == (b.unit, b.counts)
    return bool(gap[2]) or bool(a.unit and b.unit and second[0][0].isdigit())


def _is_open_choice(first: re.Match[str], last: re.Match[str]) -> bool:
    """Equations for different things, as in "x = 2, y = 3", are steps, and the last gives the result."""
    a, b = read_formula(first).sides, read_formula(last).sides
    return len(b) == 1 or a[0] == b[0]
