"""Look at a corpus's spelling as a whole: ask where a rule may harm it, and point out what looks like a slip."""

import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import regex

from nanoaudio.alphabet.cleaning import APOSTROPHES, INNER_SIGNS, JOINERS, MODIFIERS, SPACED_LETTER, pattern
from nanoaudio.alphabet.rules import Rulebook

_SAMPLED_TEXTS = 5000
_TURKISH_WORD = regex.compile(r"\b(?:(?=\p{Ll})\p{Ll}*ı\p{Ll}*|(?=\p{Lu}*İ)\p{Lu}{2,})\b")  # a name would not count
_TURKISH_SHARE = 0.05  # of the words; a quarter of Turkish ones match
_COMMON = 0.02  # of the texts, or for a sign that also punctuates, of the words. No model could learn a rarer letter
_FEWEST = 3
_MANY_TEXTS = 0.1
_NAMED_TEXTS = 0.2

_IN_WORDS = r"[\p{L}\p{M}\p{N}']"
_L = SPACED_LETTER
_SIGN = rf"[^\p{{L}}\p{{M}}\p{{N}}\s{JOINERS}{MODIFIERS}]"
_PUNCTUATION = r"[[\p{Terminal_Punctuation}\p{Quotation_Mark}\p{Ps}\p{Pe}\p{Pd}¿¡…/]--']"
# A sign in a place where no punctuation stands, and one in a place where some does.
_AS_LETTER = pattern(
    rf"""(?={_SIGN}) (?!(?<={_L})[{INNER_SIGNS}]{_L})
    (?: (?!{_PUNCTUATION}) (?: (?<={_L}). | .(?={_L}) | \p{{Co}} )
      | [:?!](?=[:']?{_L}) | (?<!{_L})/(?={_L}) | (?<={_L})[\p{{Quotation_Mark}}\p{{Ps}}\p{{Pe}}](?={_L}) )"""
)
_AS_EITHER = pattern(
    rf"""(?={_SIGN}) (?: (?<={_L}){_PUNCTUATION}(?={_L}) | (?<={_L})\p{{Pd}} | (?<!^)\p{{Pd}}(?={_L})
    | (?<=\ \S{{0,30}}{_L})[:?!](?=\ \p{{Ll}}) | (?<=^[^"]{{0,200}})"(?=[^"]*$) )"""
)
# Cherokee and Georgian's Asomtavruli are written in capitals. Latin ones may be letters of their own, as in kRSNa.
_SPELT_BY_CASE = pattern(
    r"""[\p{Changes_When_Lowercased}--\p{Changes_When_Casefolded}] | [\p{Lu}&&\p{Block=Georgian}]
    | [\p{Ll}&&\p{Latin}][\p{Lu}&&\p{Latin}] | [\p{Lu}&&\p{Latin}]{2}[\p{Ll}&&\p{Latin}]"""
)
_BEFORE_COLON = regex.compile(r"\s*(\p{L}[\w .-]{0,30})(?:: |：)")


def _sample(texts: Sequence[str]) -> Sequence[str]:
    return texts[:: len(texts) // _SAMPLED_TEXTS + 1]


def _words(text: str) -> set[str]:
    return set(regex.findall(r"\w+", text.lower()))


def is_turkish(texts: Sequence[str]) -> bool:
    text = unicodedata.normalize("NFC", " ".join(_sample(texts)))
    return len(_TURKISH_WORD.findall(text)) > _TURKISH_SHARE * len(text.split())


def quoted(signs: str) -> str:
    """As a shell takes it, and people can read it."""
    return f'"{signs}"' if "'" in signs and not regex.search(r'["$`\\!]', signs) else shlex.quote(signs)


def _words_with(signs: regex.Pattern[str], texts: Sequence[str]) -> dict[str, list[str]]:
    """For each match, the words in which it stands."""
    words = defaultdict(list)
    for text in texts:
        for found in signs.finditer(text):
            head = text[max(0, found.start() - 20) : found.start()].rpartition(" ")[2]
            words[found[0]].append(head + text[found.start() : found.end() + 20].partition(" ")[0])
    return words


def signs_in_words(texts: Sequence[str], book: Rulebook) -> tuple[str, bool]:
    """Advice on the signs that words would lose, and whether any is so common that the user must choose."""
    decided = book.rules.get("keep", "") + regex.sub(f"[{APOSTROPHES}]", "'", book.rules.get("remove", ""))
    uses = _words_with(_AS_LETTER, texts)
    is_common = {sign: len(words) >= _COMMON * len(texts) for sign, words in uses.items()}
    n_words = sum(text.count(" ") + 1 for text in texts)
    for sign, words in _words_with(_AS_EITHER, texts).items():
        if len(words) >= max(_FEWEST, _COMMON * len(texts)) and not is_common.get(sign):
            uses[sign] = words
            is_common[sign] = len(words) >= _COMMON * n_words
    signs = "".join(sign for sign in uses if sign not in decided)
    if not signs or not book.is_on("punctuation"):
        return "", False
    shown = "  ".join(f"{sign} ({len(uses[sign])}, as in {uses[sign][0]})" for sign in signs)
    return (
        f"these signs look like letters: {shown}; give those that are part of your spelling to --keep, and those that "
        f"are punctuation to --remove, as in --keep={quoted(signs)} or --remove={quoted(signs)}. "
        f"To take one out and leave its word whole, give --replace={quoted(signs[0] + '=')}"
    ), any(is_common[sign] for sign in signs)


def _on_capitals(texts: Sequence[str], book: Rulebook) -> Iterator[str]:
    cased = [text[:40] for text in texts if _SPELT_BY_CASE.search(text)]
    is_common = len(cased) >= max(_FEWEST, _MANY_TEXTS * len(texts)) or 2 * len(cased) > len(texts)
    if is_common and book.is_on("capitals"):
        fix = "give --keep-case, or --without case-check if small letters will do"
        yield f"capitals seem to be part of the spelling, and {cased[0]!r} would be {cased[0].lower()!r}; {fix}"


def _on_names(texts: Sequence[str], book: Rulebook) -> Iterator[str]:
    openings = Counter(found[1] for found in map(_BEFORE_COLON.match, texts) if found)
    names = [name for name, count in openings.most_common(10) if count >= _FEWEST]
    is_undecided = ":" not in book.rules.get("keep", "") and book.is_on("speaker-names")
    if is_undecided and sum(openings[name] for name in names) >= _NAMED_TEXTS * len(texts) > 0:
        drop = quoted(f"(?<!\\S)({'|'.join(map(regex.escape, names))})[:：]")
        yield f"many texts start with {names[0]}: or so; give --drop {drop} if it is a name, or --without names-check"


def _on_notes(texts: Sequence[str], book: Rulebook) -> Iterator[str]:
    """Notes have words of their own, such as `laughs`."""
    for name in filter(book.acts.__contains__, ("notes", "sound-descriptions")):
        examples = book.acts[name].examples
        pairs = [(_words(example["before"]), _words(example["after"])) for example in examples]
        lost = set().union(*(before - after for before, after in pairs if after))
        are_ordinary = len(lost & _words(" ".join(texts))) >= max(_FEWEST, len(lost) / 2)
        are_whole_texts = 2 * sum(not _words(text) for text in texts) > len(texts)  # as phoneticians write them
        if book.acts[name].count >= max(_FEWEST, _MANY_TEXTS * len(texts)) and (are_ordinary or are_whole_texts):
            fix = f"give --without {name} if they are spoken, or --without notes-check if they are not"
            yield f"many texts have ordinary words in brackets, as in {examples[0]['before'][:60]!r}; {fix}"


def questions(texts: Sequence[str], book: Rulebook) -> list[str]:
    """What else only the user can settle. The texts are cleaned, and still have their capitals and signs."""
    checks = {"case-check": _on_capitals, "names-check": _on_names, "notes-check": _on_notes}
    return [question for name in filter(book.is_on, checks) for question in checks[name](texts, book)]


def _shape(character: str) -> str:
    """The same for characters that Unicode lists as easily confused: unicode.org/reports/tr39, section 4."""
    from confusable_homoglyphs.confusables import confusables_data

    def twins(part: str) -> set[str]:
        listed = confusables_data.get(part) or confusables_data.get(f"\u200e{part}\u200e", [])  # if it runs leftwards
        return {part, *(twin["c"].strip("\u200e") for twin in listed)}

    return "".join(min(set().union(*map(twins, twins(part)))) for part in unicodedata.normalize("NFD", character))


def script(text: str) -> str:
    """That of its first letter, by Unicode's name for it."""
    name = unicodedata.name(next(filter(str.isalpha, text), text[:1] or " "), "?").split()[0]
    return "CJK" if name in ("HIRAGANA", "KATAKANA") else name


def lookalikes(texts: Sequence[str]) -> Iterator[str]:
    """Pairs that look alike: of two scripts and beside the same letters, or of one and in different texts."""
    texts = _sample(texts)
    counts = Counter(regex.findall(_IN_WORDS, "".join(texts)))
    neighbours = defaultdict(set)
    for first, second in set(regex.findall(f"({_IN_WORDS})({_IN_WORDS})", " ".join(texts), overlapped=True)):
        neighbours[first].add(second)
        neighbours[second].add(first)
    by_shape = defaultdict(list)
    for letter in [] if "".join(counts).isascii() else counts:
        for shape in {_shape(letter), _shape(letter if letter.isascii() else letter.upper())}:
            by_shape[shape].append(letter)
    main_script = script(max(counts, key=counts.__getitem__, default=" "))
    for alike in by_shape.values():
        usual = max(alike, key=lambda letter: (script(letter) == main_script, letter.isalpha(), counts[letter]))
        for rare in alike:
            if (rare + usual).isascii() or rare.upper() == usual.upper():
                continue
            with_rare = [text for text in texts if rare in text]
            by_chance = len(with_rare) * sum(usual in text for text in texts) / len(texts)
            is_telling = by_chance >= _FEWEST or len(with_rare) >= _MANY_TEXTS * len(texts)
            keep_apart = is_telling and 4 * sum(usual in text for text in with_rare) < by_chance
            if keep_apart if script(rare) == script(usual) else neighbours[rare] & neighbours[usual]:
                pair = " and ".join(f"{letter} ({unicodedata.name(letter, '?')})" for letter in (rare, usual))
                fix = f"if they are one letter, give --replace={quoted(f'{rare}={usual}')}, or the reverse"
                yield f"{pair} look alike, as in {with_rare[0][:40]!r}; {fix}"
