"""Where a completion states its result: in a mark, after "the answer is", or else in its last formula."""

import re
from dataclasses import replace

from objectives_envs.text._finding import FORMULA, SCALE, Result, given_result, is_doubted, read_formula
from objectives_envs.text._notation import plain
from objectives_envs.text._units import UNIT
from objectives_envs.text.marks import last_mark

_LABEL = re.compile(r"(?i)(?:\banswer(?: is\b:?|:)|答案[是:]:?)(?!\s*\n\s*1\. )\s*")
_STATEMENT = re.compile(
    r".{0,500}?(?=[.;](?:\s|\Z)|[\n。]|\Z|,? (?:because|since|which)\b|, not | \([a-z]{3,} \w)"
)
_TAKEN_BACK = re.compile(
    r"(?i)\b(?:(?-i:Or)|wait|actually|mistake|(?:that|this|it)(?:'s| is) (?:wrong|incorrect))\b"
)
_BOX = "987654321"  # stands for the mark while the text around it is read
_AMOUNT = re.compile(rf"{_BOX}({SCALE})(?: ?{UNIT})?")
_IN_FORMULA = re.compile(
    rf"(?:[+*/^√±×÷·≠]|\d ?-| [<>]|!=|\\(?:times|cdot|pm|neq?|sqrt\{{)) ?{_BOX}|\d{_BOX}"
    rf"|{_BOX}(?: ?(?:[+*^×÷]|[-/] ?\d|\\times|\\cdot)|(?!{UNIT})[A-Za-z]\b)"
)
_OR = r"[\s,(]*\bor(?! (?:about|approx|equiv))(?: [a-z]+)?,?\s*"


def stated_result(completion: str, *, wants_number: bool) -> tuple[list[str], Result]:
    """The texts that may spell the answer, and the result that they give."""
    before, marked, after = last_mark(completion) or ("", None, completion)
    text, found = plain(after), None
    for label in _LABEL.finditer(text) if marked is None or wants_number else ():
        said = _STATEMENT.match(text, label.end())
        is_candidate = said and re.search(r"\d" if wants_number else r"\w", said[0])
        if is_candidate and not is_doubted(text[max(label.start() - 80, 0) : label.start()]):
            found = said
    if found:
        rest = text[found.end() :]
        if _TAKEN_BACK.search(rest):
            return [], Result()
        # After "Answer:", a sentence or a sum that more numbers follow may be the first step of a solution.
        is_step = re.search(r"\A[A-Za-z]{2,} [A-Za-z]|\d ?=", found[0]) and re.search(r"\d", rest)
        result = given_result("" if is_step else found[0], wants_number=wants_number, is_stated=True)
        return [text, found[0], found[0] + rest], result
    if marked is None:
        return [text], given_result(completion, wants_number=wants_number)
    if _TAKEN_BACK.search(text):
        return [], Result()
    return _in_sentence(before, marked, after, wants_number)


def _in_sentence(before: str, marked: str, after: str, wants_number: bool) -> tuple[list[str], Result]:
    """A box takes the sign, scale and unit beside it. It is void if its sentence changes or denies it."""
    before, after = (re.sub(r"(?<!\\)\$", "", each) for each in (before[-200:], after[:200]))
    head, _, tail = (sentence := plain(before + _BOX + after)).partition(_BOX)
    amount = _AMOUNT.match(_BOX + tail)
    assert amount is not None
    sign, money = re.findall(r"(-|(?<=[=(] )- )?([$€£¥₹]?)\Z", head)[0]
    outer, text = read_formula(amount), sign + money + marked + amount[1]
    own = given_result(text, wants_number=wants_number, is_marked=True)
    if not own.unit and not own.counts:
        own = replace(own, unit=outer.unit, counts=outer.counts, direction=own.direction or outer.direction)
    rivals: list[re.Match[str] | None] = []
    if gap := re.search(rf"{_OR}\Z", head):
        rivals.append([None, *FORMULA.finditer(head, 0, gap.start())][-1])
    if gap := re.match(rf"(?: [a-z]+)??{_OR}", rest := amount.string[amount.end() :]):
        rivals.append(FORMULA.match(rest, gap.end()))
    box = re.search(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}[ ,;]*(?:and )?\Z", head)
    is_void = (
        outer.formula != _BOX
        or _IN_FORMULA.search(sentence)
        or (sign and re.search(r"[-+=,]", marked))
        or is_doubted(head, bounds_count=False)
        or (box and box[1].strip() != plain(marked))
        or any(rival is None or not own.restates(read_formula(rival)) for rival in rivals)
    )
    return ([], Result()) if is_void else ([plain(text)], own)
