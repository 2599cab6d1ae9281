"""Who holds an app's name: they know its callers again, and a stranger who takes it does not."""

from msgspec import Struct

from tollhouse.proxy.config.loads import Load


class Tenure(Struct, frozen=True):
    # The first load's id and owners, and not a random number: if a load with a mistyped owner is
    # put right, the app has its callers back.
    began_as: tuple[str | None, tuple[str, ...]]
    app_id: str | None  # this and the owners are the latest that any load stated
    owners: tuple[str, ...]


def tenure_after(before: Tenure | None, load: Load) -> Tenure:
    app_id, owners = load.app_id_hex, tuple(sorted(set(load.owners)))
    if before is None or _is_strangers(load, before):
        return Tenure((app_id, owners), app_id, owners)
    return Tenure(before.began_as, app_id or before.app_id, owners or before.owners)


def _is_strangers(load: Load, before: Tenure) -> bool:
    other_id = load.app_id_hex and before.app_id and load.app_id_hex != before.app_id
    other_owners = load.owners and before.owners and set(load.owners).isdisjoint(before.owners)
    return bool(other_id or other_owners)
