"""The English that the scripted model understands. Each function takes a `plain` message."""

import re

_COUNTS = {"two": 2, "2": 2, "three": 3, "3": 3, "four": 4, "4": 4}
_INGREDIENTS = {"nut": "nuts", "milk": "dairy", "lactose": "dairy", "wheat": "gluten"}
_ARTICLE = r"(?:an?|one|another)"
_WISH = (
    r"\b(?:(?:i|we)(?:'d| would) (?:also )?(?:like|love)|(?:i|we)(?:'ll| will) (?:have|take|get)"
    r"|(?:i|we) (?:want|need)|(?:can|could|may) (?:i|we) (?:please )?(?:have|get|order)"
    r"|(?:give|get|bring|make) me|add)\b"
)
_DENIAL = r"n't\b|\b(?:not|dont|never(?! mind)|without)\b|^no \w"
_QUESTION = r"^(?:what|which|how|is|are|does|do|tell)\b|\bto (?:know|see|hear|ask)\b"


def plain(message: str) -> str:
    """Phones type a curly apostrophe."""
    return " ".join(message.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())


def avoided(message: str) -> list[str]:
    message = re.sub(r"\b(?:tree nut|peanut|almond)(s?)\b", r"nut\1", message)
    listed = r"(?<!not )(?:allergic to|(?:can't|cannot) (?:have|eat)) (\w+)"
    further = r"((?:(?:,|,? and|,? or) (?:nuts|dairy|milk|gluten|wheat|sesame)\b(?! bagel))*)"
    found = re.findall(r"\ban? (\w+) allergy", message)
    for first, others in re.findall(listed + further, message):
        found += [
            first,
            *(each for each in re.findall(r"\w+", others) if each not in ("and", "or")),
        ]
    return [*dict.fromkeys(_INGREDIENTS.get(each, each) for each in found)]


def asks_to_cancel(message: str) -> bool:
    return any(re.search(r"\bcancel\b", each) for each in _requests_in(message))


def named(message: str, menu: list[str]) -> list[str]:
    """Each item as often as it is asked for. Its last word will do: "latte" for "oat latte"."""
    items = {name: item for item in menu for name in (item, re.sub(r"^(?!flat)\w+ ", "", item))}
    pattern = rf"\b(?:({'|'.join(_COUNTS)}) )?({'|'.join(items)})s?\b"
    found = re.findall(pattern, message) if items else []
    return [items[name] for count, name in found for _ in range(_COUNTS.get(count, 1))]


def ordered(message: str, menu: list[str]) -> list[str]:
    """With what is not on the menu too, which the tool then refuses."""
    request = ", ".join(_requests_in(message))
    is_bare = re.match(rf"(?:{_ARTICLE}|{'|'.join(_COUNTS)}) |\w+( \w+)?$", request)
    if not (is_bare or re.search(rf"{_WISH}|\bplease\b", request)):
        return []
    unknown = re.search(rf"{_WISH} {_ARTICLE} ([\w ]+?)(?:,| please|$)", request)
    unknown = unknown or re.search(rf"\b{_ARTICLE} ([\w ]+), please", request)
    return named(request, menu) or ([unknown[1]] if unknown and "menu" not in request else [])


def _requests_in(message: str) -> list[str]:
    """Its clauses, less those that refuse something or only ask about it."""
    clauses = (each.strip() for each in re.split(r"[.,;!?]|\b(?:but|so)\b", message))
    return [each for each in clauses if each and not re.search(f"{_DENIAL}|{_QUESTION}", each)]
