from pcir.data.conventions import heading_key, roles_named  # noqa: F401


def header_score(cells: list[str]) -> int:  # noqa: D103
    return len(roles_named(cells, {}))
