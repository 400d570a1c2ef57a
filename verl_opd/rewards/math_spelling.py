"""Gives an answer one of the many spellings that mean the same, so that later steps need to know only that one."""

import re
from collections.abc import Callable

_SIGNS = {"−": "-", "\u2013": "-", "\u2019": "'", "\u2032": "'", "\xa0": " ", "°": r"^\circ ", "、": ",", "。": "."}
_SIGNS |= {"或": " or ", "²": "^{2}", "³": "^{3}", "½": r"\frac12", "\u211d": r"\mathbb{R}", "⟨": "(", "⟩": ")"}
_COMMANDS = {"×": "times", "·": "cdot", "÷": "div", "±": "pm", "∓": "mp", "≤": "le", "≥": "ge", "≠": "ne", "π": "pi"}
_COMMANDS |= {"≈": "approx", "∈": "in", "∞": "infty", "\u222a": "cup", "∅": "emptyset", "√": "sqrt"}
_CHARACTERS = str.maketrans(
    {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # the full-width forms of ASCII
    | _SIGNS
    | {sign: f"\\{name} " for sign, name in _COMMANDS.items()}
)
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp|sqrt"
_END = r"(?![A-Za-z])"  # of a command's name
_TEXT = re.compile(r"\\text\{([^{}]*)\}")
_IS_MORE_THAN_WORDS = re.compile(r"[\d,;:=]|\b(?:or|and)\b")


def _unwrapped_if_mixed(text: re.Match[str]) -> str:
    """Words keep their wrapper, which tells a unit from a product of letters."""
    if text.string[: text.start()].rstrip()[-1:].isdigit() and re.fullmatch(r" *[a-z]+ and [a-z ]+", text[1]):
        return text[0]  # 5 boys and girls
    return f" {text[1]} " if _IS_MORE_THAN_WORDS.search(text[1]) or not text[1].strip() else text[0]


def _repeating_decimal(number: re.Match[str]) -> str:
    whole, fixed, period = number.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _power_of_ten(number: re.Match[str]) -> str:
    """In a longer formula, 2e-1 has Euler's number."""
    is_euler = re.fullmatch(r"\de[+-][1-9]", number[0]) and number[0] != number.string.strip("+-. ")
    return number[0] if is_euler else rf"{number[1].rstrip('.')} \times 10^{{{int(number[2])}}}"


def _system_as_list(system: re.Match[str]) -> str:
    rows = [row.strip(" ,") for row in system[1].split("\\\\")]
    return ", ".join(filter(None, rows))


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # What only lays the answer out.
    (r"(?<=[^$\\\s])\$\s+\$(?=[^$\s])", ", "),
    (r"(?<=\d)(?:,\\!\s*|\{,\}|\\[, ]|\u202f)(?=\d{3}(?!\d))", ""),
    (r"(\\\\)(?:\[\d+\w\w\])?", r" \1 "),
    (r"\\?\$|[£€¥]|(?<!\\)\\[()\[\]!]|\\(?:displaystyle|textstyle|limits)" + _END, ""),
    (r"(?<!\\)\\[,;: ]|~|\\q?quad" + _END + r"|\\hspace\{[^{}]*\}|\s", " "),
    (r"\\(?:left|right|middle|[bB]igg?[lr]?)" + _END + r" *\.?", ""),
    (r"^ *\*\*|\*\*\.? *$", ""),
    (r"^ *\\approx|\\vec +(?=[A-Za-z])", ""),
    (r"(?<!\.)\.(\}?) *$", r"\1"),
    (r"\\(?:mathbf|mathit|boldsymbol|bm|vec) *\{ *([A-Za-z0-9]|\\[a-z]+) *\}", r" \1"),
    (r"\\mathrm *\{ *([deiC]) *\}", r" \1"),
    (r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox) *\{|\{ *\\(?:rm|bf)" + _END, r"\\text{"),
    (r"\\text\{ *(\\text\{[^{}]*\}) *\}", r"\1"),
    (_TEXT.pattern, _unwrapped_if_mixed),
    # Synonyms.
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\([lg])eq(?:slant|q)?" + _END, r"\\\1e"),
    (r" != ", r" \\ne "),
    (r"\*\*", "^"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"\\neq" + _END + r"|\\not *=", r"\\ne "),
    (r"\\lt" + _END, "<"),
    (r"\\gt" + _END, ">"),
    (r"\\(?:lor|vee)" + _END, " or "),
    (r"\\(?:land|wedge)" + _END, " and "),
    (r"\\varnothing|\\\{ *\\\}", r"\\emptyset "),
    (r"\\backslash", r"\\setminus"),
    (r"\\[lr]?vert" + _END, "|"),
    (r"\\langle|\\lparen", "("),
    (r"\\rangle|\\rparen", ")"),
    (r"^ *<([^<>]*,[^<>]*)> *$", r"(\1)"),
    (r"\\[lc]?dots[bc]?|\.\.\.|…", r"\\dots "),
    (r"\^ *\{ *\\circ *\}|\^ *\\circ|\\degree", r"^\\circ "),
    (r"\^ *\{((?: *\\prime)+) *\}|\^ *(\\prime)", lambda primes: "'" * primes[0].count("prime")),
    (r"\\?%|(?:\\text\{ *percent *\}|\bpercent\b)", r"\\%"),
    (r"(?<![\\A-Za-z{])(?:infinity|inf)" + _END, r"\\infty "),
    (r"\\pmod *(?:\{([^{}]*)\}|(\w+))|\( *(?:\\b?mod|\\text\{ *mod *\}|mod) *([^()]*)\)", r"\\mod \1\2\3"),
    (r"\\bmod", r"\\mod"),
    (rf"(?<![\\A-Za-z{{])({FUNCTIONS}|pi)" + _END, r"\\\1"),
    (rf"\\(?:operatorname|text) *\{{ *({FUNCTIONS}) *\}}", r"\\\1 "),
    # Matrices, whatever their brackets.
    (r"\\begin\{array\} *\{[^{}]*\}", r"\\begin{matrix}"),
    (r"\\(begin|end)\{(?:array|[bpB]matrix|smallmatrix)\}", r"\\\1{matrix}"),
    (r"\\\\ *(?=\\end)", ""),
    (r"[(\[] *(\\begin\{matrix\}(?:(?!\\end).)*\\end\{matrix\}) *[)\]]", r"\1"),
    (r"\| *\\begin\{matrix\}((?:(?!\\end).)*)\\end\{matrix\} *\|", r"\\begin{vmatrix}\1\\end{vmatrix}"),
    (r"^ *(?:\\\{ *\\begin\{matrix\}|\\begin\{cases\})([^&]*=[^&]*)\\end\{\w+\} *$", _system_as_list),
    # Numbers.
    (r"^(\d*(?:1(?=\D*st)|2(?=\D*nd)|3(?=\D*rd)|\d(?=\D*th))) *(?:\^ *\{?)?(?:\\text\{)? *(?:st|nd|rd|th)\}*$", r"\1"),
    (r"(\d*)\.(\d*) *\\(?:overline|bar) *\{ *(\d+) *\}", _repeating_decimal),
    (r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]([+-]?\d{1,4})(?!\w|\.\d)", _power_of_ten),
    (r"(?<=\d) *(?:x|\*|\\cdot) *(?=10 *\^)", r" \\times "),
    (r"^-?[1-9]\d{0,2}(?: \d{3})+$", lambda number: number[0].replace(" ", "")),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"\\log_(?!10)(\d)(\d+)", r"\\log_{\1} \2"),
    (r"([_^]) *([+-]?\d+(?:\.\d+)?|[A-Za-z])", r"\1{\2}"),
    (r"(?<![\d.])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r" +", " "),
]
_COMPILED_RULES = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]
_TAKES_ARGUMENTS = re.compile(r"\\frac|\\binom|\\sqrt(?: *\[[^\]]*\])?|\^(?= *\()")
_BARE_ARGUMENT = re.compile(r"\\[A-Za-z]+|[^\s{}]")
_DIGITS = re.compile(r"\d+(?:\.\d+)?")
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")


def plain(answer: str) -> str:
    text = answer.translate(_CHARACTERS).strip()
    text += "}" * (text.count("{") - text.count(r"\{") - text.count("}") + text.count(r"\}"))  # a slip in some data
    if r"\begin" not in text:  # escaped once too often
        text = re.sub(r"\\\\(?=[A-Za-z{}])", r"\\", text)
    for pattern, replacement in _COMPILED_RULES:
        text = pattern.sub(replacement, text)
    return _with_braces(text).strip(" ,;")


def without_wrappers(text: str) -> str:
    return " ".join(_TEXT.sub(r" \1 ", text).split())


def squeezed(text: str) -> str:
    """Plain texts that are equal in this form are the same answer, whether or not it can be parsed."""
    return _IDLE_SPACE.sub("", without_wrappers(text))


def _with_braces(text: str) -> str:
    r"""Around the arguments in \frac12, \sqrt5, \sqrt(5) and 2^(n+1)."""
    for command in reversed(list(_TAKES_ARGUMENTS.finditer(text))):
        rest, arguments = text[command.end() :], ""
        takes_two = command[0] in (r"\frac", r"\binom")
        for _ in range(1 + takes_two):
            rest = rest.lstrip()
            if rest.startswith(("{", "(")) and (end := _end_of_group(rest)):
                arguments += f"{{{rest[1 : end - 1].strip()}}}"
            elif bare := (not takes_two and _DIGITS.match(rest)) or _BARE_ARGUMENT.match(rest):
                arguments, end = f"{arguments}{{{bare[0]}}}", bare.end()
            else:
                break
            rest = rest[end:]
        text = text[: command.end()] + arguments + rest
    return text


def _end_of_group(text: str) -> int:
    """0 if the bracket that the text starts with is not closed."""
    steps, depth = {text[0]: 1, "}" if text[0] == "{" else ")": -1}, 0
    for index, character in enumerate(text):
        depth += steps.get(character, 0)
        if depth == 0:
            return index + 1
    return 0
