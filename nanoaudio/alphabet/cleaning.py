"""What the rules do to a text. Each function takes the text and the user's choices; rules.py names and orders them."""

import unicodedata
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import regex

from nanoaudio.console import InputError

Rules = dict[str, Any]  # the user's choices, by the names of preprocess.py's flags; they travel in blobs and runs
Change = Callable[[str, Rules], str]

UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]")
SPACED_LETTER = rf"[[\p{{L}}\p{{M}}]--{UNSPACED.pattern}]"
MODIFIERS = r"[\p{Sk}--[\x00-\xff\p{Emoji}]]"  # such as tone letters, and not a keyboard's loose accents
JOINERS = "\u200c\u200d\u180e"
INNER_SIGNS = "'·׳״་"  # they spell a word when inside it: apostrophe, Catalan dot, geresh, gershayim, Tibetan tsheg
APOSTROPHES = "'’‘‛＇"
_TAGS = "a|b|c|i|s|u|em|strong|span|font|sub|sup|ruby|rb|v|lang"
_TURKISH_LETTER = regex.compile("[ıİğĞ]")
_PATTERN_SECONDS = 1  # for one text; a --drop pattern may come from somebody else's run


def pattern(source: str) -> regex.Pattern[str]:
    return regex.compile(source, regex.VERBOSE | regex.VERSION1)


def substitution(source: str, new: str | Callable[[regex.Match[str]], str]) -> Change:
    """Replace each match, unless it starts with a sign that the user keeps as a letter."""
    compiled = pattern(source)

    def change(text: str, rules: Rules) -> str:
        def replace(found: regex.Match[str]) -> str:
            if found[0][0] in rules.get("keep", ""):
                return found[0]
            return found.expand(new) if isinstance(new, str) else new(found)

        return compiled.sub(replace, text)

    return change


remove_readings = substitution(
    r"""(?i) <(rt|rp)>[^<]*+(?:</\1>)?                                    # in HTML and WebVTT
    | (?<=\p{Han})[《（(][\p{Hiragana}\p{Katakana}ー]{1,20}[》）)]         # in plain Japanese""",
    "",
)
_remove_tags = substitution(
    rf"""(?i) <(?P<gap>br)\ ?/?>
    | </(?:{_TAGS})> | <(?:{_TAGS})(?:\.[\w.-]+|\ +[\w:-]+=[^<>]{{1,200}})>
    | <(?P<tag>{_TAGS})>(?:(?=[^<]*+</(?P=tag)>)|(?![\p{{L}}\p{{M}}]))
    | (?<![\p{{L}}\p{{M}}])<(?:{_TAGS})>                                  # so ha<b>ku is no tag, unless </b> follows
    | <(?:v|lang)[ .][^<>]{{0,200}}> | <\d[\d:]*+[.,]\d++>                # WebVTT's speaker, language and times
    | \{{(?:\\|[a-z]:)[^{{}}]*+\}}                                        # a subtitle's style
    | \x1b\[[\d;]{{0,20}}[a-z]                                            # a terminal's colour""",
    lambda tag: "\n" if tag["gap"] else "",
)
open_infixes = substitution(
    rf"""(?<={SPACED_LETTER}) [<\[⟨‹](?P<infix>{SPACED_LETTER}{{1,4}})[>\]⟩›] (?={SPACED_LETTER})
    | [<⟨](?P<infix>\p{{Ll}}{{1,2}})[>⟩] (?=\p{{Ll}})""",
    r"\g<infix>",
)
remove_notes = substitution(
    r"""\[(?:[^\[\]]|\[[^\[\]]*+\])*+\] | ［[^［］]*+］ | \{[^{}]*+\}
    | </?[\p{L}_\#][\w:.\#-]{0,40}(?:\ \w{1,20}|\ +[\w:-]+=[^<>]{1,200})?\ ?/?>    # <unk>, <no speech>, <p id="a">
    | (?<!\S)!SIL(?!\S) | \+\+\w{1,40}\+\+                                       # Kaldi's and Sphinx's""",
    " ",
)
# Other code points for a letter: by its place in an Arabic word, its width or its font; ligatures; and the radicals
# that PDFs give for Han characters. Superscripts are left alone, for they spell aspiration and tone.
plain_shapes = substitution(
    r"""[[\p{dt=Initial}\p{dt=Medial}\p{dt=Final}\p{dt=Isolated}\p{dt=Wide}\p{dt=Narrow}\p{dt=Font}\ufb00-\ufb4f]
    &&[\p{L}\p{M}\p{N}]||\u2f00-\u2fd5\u0640]""".replace("\n    ", ""),
    lambda shape: unicodedata.normalize("NFKC", shape[0]).lstrip(" \u0640"),  # that is the stroke that widens a word
)
remove_invisible = substitution(
    rf"[[\p{{Cc}}\p{{Cf}}\p{{Cs}}]--[\s{JOINERS}]] | (?<!\p{{L}})\p{{Variation_Selector}}", ""
)
_straighten = substitution(f"[{APOSTROPHES[1:]}] | (?P<double>[“”„])", lambda sign: '"' if sign["double"] else "'")
_straighten_more = substitution(r"[´`′] | (?<=[\p{L}\p{M}])(?<!ʼ)ʼ(?!ʼ)(?=\p{L})", "'")


def mend_encoding(text: str, rules: Rules) -> str:
    if text.isascii():
        return text
    import ftfy

    return ftfy.fix_encoding(text)


def remove_markup(text: str, rules: Rules) -> str:
    if "&" in text:
        from ftfy.fixes import unescape_html  # unlike the standard library's, it leaves "this&not that" alone

        text = unescape_html(text)
    return _remove_tags(text, rules)


def drop_patterns(text: str, rules: Rules) -> str:
    for drop in rules.get("drop", ()):
        try:
            text = regex.sub(drop, "", text, timeout=_PATTERN_SECONDS)
        except regex.error as error:
            raise InputError(f"--drop {drop} is not a regular expression ({error}); put \\ before signs") from None
        except TimeoutError:
            raise InputError(f"--drop {drop} takes too long on {text[:40]!r}; write a simpler pattern") from None
    return text


@lru_cache
def _replacements(pairs: tuple[str, ...], keep_case: bool) -> tuple[regex.Pattern[str], list[str]]:
    """A group for each FROM, the longest first. A TO stands for itself, so that c=ch leaves ch alone."""
    table = {}
    for pair in pairs:
        if "=" not in pair[1:]:
            raise InputError(f"--replace {pair}: write FROM=TO, as in --replace ş=ș")
        old, _, new = pair[1:].partition("=")
        table[pair[0] + old] = new
    table = {new: new for new in table.values() if new} | table
    olds = sorted(table, key=len, reverse=True)
    groups = [
        f"((?i:{regex.escape(old)}))" if old.islower() and not keep_case else f"({regex.escape(old)})" for old in olds
    ]
    return regex.compile("|".join(groups).replace("'", f"[{APOSTROPHES}]")), [table[old] for old in olds]


def replace_letters(text: str, rules: Rules) -> str:
    if not rules.get("replace"):
        return text
    olds, news = _replacements(tuple(rules["replace"]), rules.get("keep_case", False))
    return olds.sub(lambda old: news[(old.lastindex or 1) - 1], text)


def remove_signs(text: str, rules: Rules) -> str:
    for sign in rules.get("remove", ""):
        signs = APOSTROPHES if sign in APOSTROPHES else regex.escape(sign)
        at_an_edge = rf"(?<![\p{{L}}\p{{M}}])[{signs}]|[{signs}](?!\p{{L}})"  # within a word, these spell it
        text = regex.sub(at_an_edge if sign in INNER_SIGNS + APOSTROPHES else signs, " ", text)
    return text


def straighten(text: str, rules: Rules) -> str:
    if rules.get("version", 1) < 3:  # models of then have learnt an apostrophe for these too
        text = _straighten_more(text, rules)
    return _straighten(text, rules)


def undot(text: str, rules: Rules) -> str:
    """In Turkish and its kin, I is the capital of ı. Elsewhere that holds only within a name such as Işık."""

    def undot_word(word: regex.Match[str]) -> str:
        is_turkish = word[0] != "I" and (rules.get("turkish") or _TURKISH_LETTER.search(word[0]))
        return word[0].replace("I", "ı") if is_turkish else word[0]

    if rules.get("version", 1) == 1:  # it went by each text
        return text.replace("I", "ı") if _TURKISH_LETTER.search(text) else text
    return regex.sub(r"\p{L}+", undot_word, text) if "I" in text else text


def lower_case(text: str, rules: Rules) -> str:
    return text.replace("İ", "i").lower()  # lower() would add a combining dot


@lru_cache
def _word_pattern(keep: str, version: int) -> regex.Pattern[str]:
    letter = r"\p{L}\p{M}" + MODIFIERS * (version >= 3) + "".join(f"\\U{ord(sign):08x}" for sign in keep)
    return pattern(rf"[{letter}\p{{N}}] (?: [{letter}\p{{N}}{JOINERS}] | [{INNER_SIGNS}](?=[{letter}]) )*")


def words(text: str, rules: Rules) -> str:
    return " ".join(_word_pattern(rules.get("keep", ""), rules.get("version", 1)).findall(text))
