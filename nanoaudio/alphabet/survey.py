"""Look at a corpus's text as a whole: choose its rules, and tell its owner what they change."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

from nanoaudio.alphabet import cleaning
from nanoaudio.alphabet.normaliser import RULES_VERSION, Changes, Rules, word_pattern
from nanoaudio.alphabet.vocab import UNSPACED
from nanoaudio.console import InputError

_SAMPLED_TEXTS = 2000
_TURKISH_WORD = regex.compile(r"\b(?:(?=\p{Ll})\p{Ll}*ı\p{Ll}*|(?=\p{Lu}*İ)\p{Lu}{2,})\b")  # a name would not count
_TURKISH_SHARE = 0.05  # of the words; a quarter of Turkish ones match
_LETTER_CATEGORIES = ("Sk", "Co", "Mn", "Mc")  # tone letters and accents, a font's private letters, loose marks
_COMMON_SHARE = 0.02  # a sign that is rarer, for each text, is no letter that a model could learn
_INSIDE_SHARE = 0.25  # a sign that stands between letters this often is part of the spelling
_N_TAGS_SHOWN = 10
_PARENTHESES = regex.compile(r"\(\p{L}[^()]{0,80}\)")
_SPEAKER_NAME = regex.compile(r"[^\W\d][\w .-]{0,30}: ")
_NAMED_SHARE = 0.5  # of the texts


def choose_rules(
    texts: Sequence[str], keep_case: bool, keep_punctuation: bool, keep: str, drop: Sequence[str]
) -> Rules:
    sample = " ".join(texts[:: len(texts) // _SAMPLED_TEXTS + 1])
    sample = unicodedata.normalize("NFC", sample)
    drop = [unicodedata.normalize("NFC", pattern) for pattern in drop]
    cleaning.drop_patterns("", drop)  # a bad pattern is refused even if there is no text
    signs = {unicodedata.normalize("NFC", sign) for sign in keep if not sign.isspace()}
    return {
        "keep_case": keep_case,
        "keep_punctuation": keep_punctuation,
        "version": RULES_VERSION,
        "keep": "".join(sorted(signs)),
        "drop": drop,
        "turkish": len(_TURKISH_WORD.findall(sample)) > _TURKISH_SHARE * len(sample.split()),
    }


def _is_spaced_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM" and not UNSPACED.match(character)


def _count_signs(changes: Sequence[Changes], keep: str) -> tuple[Counter[str], Counter[str]]:
    """How often each sign was removed, and how often from between two letters."""
    removed: Counter[str] = Counter()
    inside: Counter[str] = Counter()
    word_or_sign = regex.compile(rf"(?:{word_pattern(keep).pattern}|\s)*+(\S)?")
    for change in changes:
        if change.with_signs.replace(" ", "").isalpha():  # nothing to count, and far quicker to see
            continue
        text = f" {change.with_signs} "
        for match in word_or_sign.finditer(text):
            if match[1]:
                removed[match[1]] += 1
                if _is_spaced_letter(text[match.start(1) - 1]) and _is_spaced_letter(text[match.end(1)]):
                    inside[match[1]] += 1
    return removed, inside


def _looks_like_a_letter(sign: str, share_inside: float) -> bool:
    category = unicodedata.category(sign)
    if sign == "'" or category in _LETTER_CATEGORIES:  # an apostrophe at a word's edge is often a glottal stop
        return True
    return share_inside >= _INSIDE_SHARE and category != "Pd" and sign not in ".,/"  # those join whole words


def list_counts(counts: Counter[str], limit: int | None = None) -> str:
    def visible(item: str) -> str:
        return item if item.isprintable() else ascii(item)

    return "  ".join(f"{visible(item)} ({count})" for item, count in counts.most_common(limit))


def _quoted(signs: str) -> str:
    """As a shell takes it, and people can read it."""
    if "'" not in signs:
        return f"'{signs}'"
    return '"' + regex.sub(r'["$`\\]', r"\\\g<0>", signs) + '"'


def describe_changes(
    changes: Sequence[Changes], rules: Rules, not_letters: str | None = None
) -> tuple[Counter[str], list[str]]:
    """The count of each removed sign, and a warning for each change that the user may not want.

    Unless `not_letters` is None, it must hold every common sign that looks like a letter and was removed.
    """
    warnings = []
    n_mended = sum(change.mended for change in changes)
    if n_mended:
        warnings.append(f"{n_mended} texts had been encoded twice, as in cafÃ©, and are mended; check the manifest")
    n_reshaped = sum(change.reshaped for change in changes)
    if n_reshaped:
        warnings.append(f"{n_reshaped} texts had presentation forms, or wide or narrow letters; those are made plain")
    tags = Counter(tag for change in changes for tag in change.tags)
    if tags:
        warnings.append(
            f"removed {tags.total()} tags and pieces of markup: {list_counts(tags, _N_TAGS_SHOWN)}; "
            r"if the words in brackets are spoken, remove just the brackets with --drop '[][{}<>]'"
        )

    removed, inside = _count_signs(changes, rules["keep"])
    letters = "".join(sign for sign in removed if _looks_like_a_letter(sign, inside[sign] / removed[sign]))
    letters = "".join(sign for sign in letters if sign not in (not_letters or ""))
    counts = Counter({sign: removed[sign] for sign in letters})
    if not_letters is not None and any(count >= _COMMON_SHARE * len(changes) for count in counts.values()):
        raise InputError(
            f"these signs look like letters: {list_counts(counts)}; give those that are part of your spelling to "
            f"--keep, and the others to --remove, as in --keep={_quoted(letters)} or --remove={_quoted(letters)}"
        )
    if letters:
        warnings.append(
            f"removed signs that look like letters: {list_counts(counts)}; to keep them, give --keep={_quoted(letters)}"
        )

    n_bracketed = sum(bool(_PARENTHESES.search(change.with_signs)) for change in changes)
    if n_bracketed:
        warnings.append(rf"{n_bracketed} texts keep words in (brackets); if nobody says them, give --drop '\(.*?\)'")
    n_named = sum(bool(_SPEAKER_NAME.match(change.with_signs)) for change in changes)
    if n_named > _NAMED_SHARE * len(changes) and ":" not in rules["keep"]:
        warnings.append(f"{n_named} texts seem to start with a speaker's name; to remove it, give --drop '^[^:]*:'")
    return removed, warnings
