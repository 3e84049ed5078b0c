"""Handles the requests that show held changes and work out their releases."""

import itertools
from collections.abc import Mapping, Sequence

from agentguard.errors import AgentGuardError
from agentguard.gate import path_lists
from agentguard.gate import worker_messages as messages
from agentguard.gate.rules import GateRules, cleaned_from
from agentguard.gate.worker import check
from agentguard.gate.worker.link import Link
from agentguard.gate.worker.trees import content_id, node_of
from agentguard.gate.worker.unfiltered_files import FilterFinder

_MAX_SUMMARIES = 100


def _selected(link: Link, held: messages.Held, selections: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the held paths of each selection that has any, with their reasons."""
    found: dict[str, dict[str, str]] = {one: {} for one in selections}
    for path, reason in (link.read_list(held.path_list) if held.path_list else held.reasons).items():
        for one in filter(found.__contains__, path_lists.selections_with(path)):
            found[one][path] = reason
    return {one: reasons for one, reasons in found.items() if reasons}


def _union(selected: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    return dict(sorted({path: why for reasons in selected.values() for path, why in reasons.items()}.items()))


def select_held(link: Link, request: messages.SelectHeld) -> list[int]:
    found = _selected(link, request.held, request.selections)
    return [number for number, one in enumerate(request.selections) if one in found]


def held_diff(link: Link, request: messages.HeldDiff) -> tuple[bool, dict[str, str]]:
    trees, selected = link.trees(), _selected(link, request.held, request.selections)
    chosen, exported = _union(selected), trees.of_commit(request.exported)
    shown = trees.edited(trees.of_commit(request.vetted), {path: trees.file_at(exported, path) for path in chosen})
    # As text, even if git takes a file for binary: one NUL must not hide a script.
    options = ("-r", "--patch", "--text", "--no-renames")
    link.send_data(link.git.stream("diff-tree", *options, request.vetted, str(shown.oid)), request.most)
    if path_lists.fits(chosen):
        return True, chosen
    first = itertools.islice(selected.items(), _MAX_SUMMARIES)
    return False, {
        one: path_lists.summary(paths.values()) if path_lists.is_directory(one) else paths[one] for one, paths in first
    }


def release(link: Link, request: messages.Release) -> messages.Releases:
    trees, rules = link.trees(), link.with_all_releases(request.rules)
    tree, accepted = trees.of_commit(request.exported), [trees.of_tree(request.start), trees.of_commit(rules.base)]
    nodes = {path: trees.file_at(tree, path) for path in _union(_selected(link, request.held, request.selections))}
    added = {path: [content_id(node)] for path, node in nodes.items()}
    if rules.filter_drivers is not None:
        finder = FilterFinder(rules.filter_drivers, link.checkout.filter_names)
        for path, name in finder.unfiltered(link.git, trees, nodes, accepted, tree).items():
            if name not in rules.filter_drivers:
                raise AgentGuardError(
                    f"{path} must pass through the filter {name}, which your git does not have here. "
                    "Nothing was released.",
                    f"Unlock the repository, or set filter.{name}.clean, and release it again.",
                )
            if node := nodes[path]:
                link.send_data(link.git.stream("cat-file", "blob", str(node.oid)))
                added[path] = [cleaned_from(content_id(node)), f"{node.mode:o} {link.ask(messages.Clean(path, name))}"]
    new = {path: [*rules.released.get(path, ()), *contents] for path, contents in added.items()}
    return _releases(link, request.rules, new)


def release_own(link: Link, request: messages.ReleaseOwn) -> messages.Releases:
    trees, rules, new = link.trees(), link.with_all_releases(request.rules), {}
    for path in check.check_commits(link.git, request.tip, rules, link.checkout).held:
        contents = [content_id(trees.file_at(trees.of_commit(oid), path)) for oid in (*request.commits, request.tip)]
        tasks_own = content_id(trees.file_at(trees.of_commit(request.vetted), path))
        if not (contents := [one for one in contents if one != tasks_own]):
            continue  # it has become protected since it was delivered
        earlier = [one for one in rules.released.get(path, []) if one not in contents]
        new[path] = [*earlier, *reversed(dict.fromkeys(reversed(contents)))]
    return _releases(link, request.rules, new)


def _releases(link: Link, rules: GateRules, new: dict[str, list[str]]) -> messages.Releases:
    """Return the new releases. If the task's record has no room for them, send them in a new path list."""
    if path_lists.fits({**rules.released, **new}):
        return new
    listed = {path: contents for path, contents in new.items() if path not in rules.released}
    if listed:
        link.send_list({**(link.read_list(rules.released_list) if rules.released_list else {}), **listed})
    return {path: contents for path, contents in new.items() if path not in listed}


def released_text(link: Link, request: messages.ReleasedText) -> None:
    contents = link.with_all_releases(request.rules).released.get(request.path)
    if contents and (node := node_of(contents[-1])) and not node.is_link:
        link.send_data([link.trees().content(node, request.most)])
