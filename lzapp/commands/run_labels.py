"""Creates short labels that distinguish groups of runs, however many settings differ."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from lzapp.commands.run_groups import RunGroup, escape_unprintable, find_differing_keys

TITLE_KEYS = ("data.env", "model.algorithm")
MAX_LABEL_SETTINGS = 3
MAX_VALUE_LENGTH = 32  # characters


class Label(NamedTuple):
    """The label of a group of runs."""

    text: str
    full_text: str | None  # its distinguishing settings, if `text` does not show them all


def label_groups(groups: Sequence[RunGroup]) -> list[Label]:
    """Return a unique label for each group. Equal texts get the group's number appended."""
    labels = [_create_label(group, groups) for group in groups]
    counts = Counter(label.text for label in labels)
    return [
        label._replace(text=f"{label.text} #{number}") if counts[label.text] > 1 else label
        for number, label in enumerate(labels, 1)
    ]


def format_full_labels(labels: Sequence[Label]) -> str:
    """Return the full text of each abbreviated label, to print below a table or plot."""
    return "".join(f"\n\n{label.text}\n  {label.full_text}" for label in labels if label.full_text)


def get_common_title(groups: Sequence[RunGroup]) -> str:
    """Return the title that all groups share, or an empty string if none or only one group."""
    titles = {escape_unprintable(_get_title(group)) for group in groups}
    return titles.pop() if len(titles) == 1 < len(groups) else ""


def format_value(value: Any) -> str:
    """Return a setting's value as one line of YAML; None as `off`, a string unquoted."""
    if isinstance(value, str):
        return value
    if value is None:
        return "off"
    text = yaml.safe_dump([value], default_flow_style=True, width=math.inf, allow_unicode=True)
    return text.strip()[1:-1]


def _get_title(group: RunGroup) -> str:
    return group.name or ", ".join(format_value(group.settings.get(key)) for key in TITLE_KEYS)


def _create_label(group: RunGroup, groups: Sequence[RunGroup]) -> Label:
    title = escape_unprintable(_get_title(group))
    settings = group.settings
    peers = [peer.settings for peer in groups if _get_title(peer) == _get_title(group)]
    keys = find_differing_keys(peers)
    keys = [key for key in keys if key in settings or not key.startswith("branch.")]
    if len(keys) > MAX_LABEL_SETTINGS:
        # As in an ablation, omit the values that a majority of the groups share.
        minority_keys = [
            key for key in keys if 2 * _count_matching_peers(settings, peers, key) <= len(peers)
        ]
        if not minority_keys:
            return Label(f"{title}, baseline", _format_settings(settings, keys))
        keys = minority_keys
    shown_keys = _select_distinguishing_keys(settings, peers, keys)
    short_text = _format_settings(settings, shown_keys, abbreviate=True)
    full_text = _format_settings(settings, keys)
    text = ", ".join(filter(None, [title, short_text]))
    if shown_keys != keys:
        text += f" and {len(keys) - len(shown_keys)} more"
    return Label(text, full_text if short_text != full_text else None)


def _count_matching_peers(
    settings: dict[str, Any], peers: Sequence[dict[str, Any]], key: str
) -> int:
    return sum(peer.get(key) == settings.get(key) for peer in peers)


def _select_distinguishing_keys(
    settings: dict[str, Any], peers: list[dict[str, Any]], keys: list[str]
) -> list[str]:
    """Greedily select the keys that leave the fewest peers matching `settings`."""
    selected: list[str] = []
    for _ in keys[:MAX_LABEL_SETTINGS]:
        matching = [
            peer for peer in peers if all(peer.get(key) == settings.get(key) for key in selected)
        ]
        counts = {
            key: _count_matching_peers(settings, matching, key)
            for key in keys
            if key not in selected
        }
        selected.append(min(counts, key=counts.__getitem__))
    return [key for key in keys if key in selected]


def _format_settings(
    settings: dict[str, Any], keys: Sequence[str], abbreviate: bool = False
) -> str:
    parts = []
    for key in keys:
        value = settings.get(key)
        value = f"{value:g}" if isinstance(value, float) else format_value(value)
        if abbreviate and len(value) > MAX_VALUE_LENGTH:
            value = f"{value[: MAX_VALUE_LENGTH // 2 - 2]}...{value[-MAX_VALUE_LENGTH // 2 + 1 :]}"
        parts.append(f"{key.removeprefix('model.').removeprefix('data.')}={value}")
    return escape_unprintable(", ".join(parts))
